"""MTP Eagle: one MTP layer with one cache, fed its own output to draft a chain."""

from dataclasses import replace

from torch import Tensor

from forerun.config import ResolvedMTPConfig
from forerun.drafters import MTPDrafter
from forerun.host import AttentionMetadata, RowLayout, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.chain import ChainBuilder
from forerun.workers.rows import KeptRows, defer, kept_rows
from forerun.workers.step import accept, commit


class MTPEagleWorker(SpecWorkerBase):
    config: ResolvedMTPConfig

    def __init__(self, config: ResolvedMTPConfig) -> None:
        super().__init__(require_config(config, ResolvedMTPConfig, mode="eagle"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        lookahead = self.config.max_draft_len - 1
        return replace(
            super().needs(draft_model),
            draft_caches=1,
            lookahead_cells=lookahead,
            prefix_lookahead=1,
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
        accepted = accept(self.config, logits, step, vocabulary.subset)
        if step.defers:
            return defer(hidden_states, accepted, attn_metadata, step)

        with phase("draft"):
            hidden = catch_up(draft_model, kept_rows(hidden_states, accepted, step), attn_metadata)
            chain = ChainBuilder(self.config, accepted, step, vocabulary.subset)
            for depth in range(step.draft_len):
                tokens = chain.draw(vocabulary.head(hidden))
                if depth + 1 < step.draft_len:
                    positions = accepted.ends + depth
                    attn_metadata.layout = RowLayout.uniform(step.slots, positions, 1)
                    hidden = draft_model(tokens, hidden, positions, attn_metadata)
        return commit(accepted, chain.drafts(), attn_metadata, step)


def catch_up(draft_model: MTPDrafter, rows: KeptRows, attn_metadata: AttentionMetadata) -> Tensor:
    """Adds `rows` to the drafter's cache. Returns the state [B, hidden size] of each last row."""
    attn_metadata.layout = rows.layout
    hidden = draft_model(rows.next_tokens, rows.hidden, rows.layout.cells, attn_metadata)
    return hidden[rows.layout.last_rows]
