"""MTP Eagle with a dynamic tree: the one MTP layer expands several nodes at each depth."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import ResolvedMTPConfig
from forerun.drafters import MTPDrafter
from forerun.host import (
    AttentionMetadata,
    RowLayout,
    SpecMetadata,
    TreeMask,
    WorkerNeeds,
    WorkerOutput,
)
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.mtp_eagle import catch_up
from forerun.workers.rows import defer
from forerun.workers.step import accept, commit
from forerun.workers.tree import grow_tree, select


class MTPEagleDynamicTreeWorker(SpecWorkerBase):
    config: ResolvedMTPConfig

    def __init__(self, config: ResolvedMTPConfig) -> None:
        super().__init__(require_config(config, ResolvedMTPConfig, mode="dynamic_tree"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        config = self.config
        assert config.dynamic_tree_max_topK is not None
        return replace(
            super().needs(draft_model),
            max_drafts=config.max_total_draft_tokens,
            branches=True,
            draft_caches=1,
            prefix_lookahead=1,
            lookahead_cells=(config.max_draft_len - 1) * config.dynamic_tree_max_topK,
        )

    def _forward_impl(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        logits: Tensor,
        attn_metadata: AttentionMetadata,
        spec_metadata: SpecMetadata,
        draft_model: MTPDrafter,
    ) -> WorkerOutput:
        step, vocabulary = spec_metadata, draft_model.vocabulary
        accepted = accept(self.config, logits, step)
        if step.defers:
            return defer(hidden_states, accepted, attn_metadata, step)

        with phase("draft"):
            hidden = catch_up(draft_model, hidden_states, accepted, attn_metadata, step)
            drafts = None
            if step.draft_len:
                expand = _Expander(draft_model, hidden, accepted.ends, step.slots, attn_metadata)
                root_logits = vocabulary.head(hidden)
                drafts = grow_tree(
                    self.config, accepted, step, vocabulary.subset, root_logits, expand
                )
        return commit(accepted, drafts, attn_metadata, step)


class _Expander:
    """Runs each level's nodes once. They stay in the drafter's cache, level after level."""

    def __init__(
        self,
        draft_model: MTPDrafter,
        root_hidden: Tensor,
        ends: Tensor,
        slots: Tensor,
        attn_metadata: AttentionMetadata,
    ) -> None:
        self._draft_model, self._attn_metadata = draft_model, attn_metadata
        self._ends, self._slots = ends, slots
        self._hidden = root_hidden[:, None]
        self._ancestors = torch.empty((len(slots), 1, 0), dtype=torch.bool, device=slots.device)

    def __call__(self, tokens: Tensor, sources: Tensor) -> Tensor:
        batch, width = tokens.shape
        cached_nodes = self._ancestors.shape[2]
        itself = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(batch, -1, -1)
        self._ancestors = torch.cat([select(self._ancestors, sources), itself], dim=2)
        mask = TreeMask(self._ends, self._ancestors.flatten(0, 1))
        layout = RowLayout.uniform(self._slots, self._ends + cached_nodes, width, mask)
        self._attn_metadata.layout = layout
        positions = (self._ends + cached_nodes // width).repeat_interleave(width)
        hidden = select(self._hidden, sources).flatten(0, 1)
        hidden = self._draft_model(tokens.flatten(), hidden, positions, self._attn_metadata)
        self._hidden = hidden.unflatten(0, (batch, width))
        return self._draft_model.vocabulary.head(self._hidden)
