"""MTP Eagle: one MTP layer with one cache, fed its own output to draft a chain."""

from dataclasses import replace

from torch import Tensor

from forerun.config import ResolvedMTPConfig
from forerun.drafters import MTPDrafter
from forerun.host import AttentionMetadata, RowLayout, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.chain import ChainBuilder
from forerun.workers.rows import defer, kept_rows
from forerun.workers.step import Accepted, accept, commit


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
            hidden = catch_up(draft_model, hidden_states, accepted, attn_metadata, step)
            chain = ChainBuilder(self.config, accepted, step, vocabulary.subset)
            for depth in range(step.draft_len):
                tokens = chain.draw(vocabulary.head(hidden))
                if depth + 1 < step.draft_len:
                    positions = accepted.ends + depth
                    attn_metadata.layout = RowLayout.uniform(step.slots, positions, 1)
                    hidden = draft_model(tokens, hidden, positions, attn_metadata)
        return commit(accepted, chain.drafts(), attn_metadata, step)


def catch_up(
    draft_model: MTPDrafter,
    hidden_states: Tensor,
    accepted: Accepted,
    attn_metadata: AttentionMetadata,
    step: SpecMetadata,
) -> Tensor:
    """Adds the kept rows to the drafter's cache.

    Returns:
        [B, hidden size], the state of each last row; or no rows, if the step drafts nothing.
    """
    rows = kept_rows(hidden_states, accepted, step)
    attn_metadata.layout = rows.layout
    inputs = rows.next_tokens, rows.hidden, rows.layout.cells, attn_metadata
    if not step.draft_len:
        draft_model.store(*inputs)
        return rows.hidden[:0]
    return draft_model(*inputs)[rows.layout.last_rows]
