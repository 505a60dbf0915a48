"""Vanilla MTP: one module, with a cache of its own, for each draft position."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import ResolvedMTPConfig
from forerun.drafters import MTPDrafter
from forerun.host import AttentionMetadata, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.chain import ChainBuilder
from forerun.workers.rows import KeptRows, defer, kept_rows
from forerun.workers.step import accept, commit


class MTPWorker(SpecWorkerBase):
    """Row i of module k joins module k - 1's state at i with the token at i + k + 1.

    So the last k rows of module k were made from drafts. Each step makes them again from what
    was really emitted, for which it keeps the target's last few states: the window.
    """

    config: ResolvedMTPConfig

    def __init__(self, config: ResolvedMTPConfig) -> None:
        super().__init__(require_config(config, ResolvedMTPConfig, mode="vanilla"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        modules = self.config.max_draft_len
        return replace(super().needs(draft_model), draft_caches=modules, prefix_lookahead=modules)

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
        step, vocabulary, modules = spec_metadata, draft_model.vocabulary, self.config.max_draft_len
        accepted = accept(self.config, logits, step, vocabulary.subset)
        if step.defers:
            return defer(hidden_states, accepted, attn_metadata, step)

        with phase("draft"):
            shape = (modules - 1, hidden_states.shape[1])
            window = step.requests.buffer("window", shape, hidden_states.dtype)
            rows = kept_rows(hidden_states, accepted, step, window)
            attn_metadata.layout = layout = rows.layout
            chain = ChainBuilder(self.config, accepted, step, vocabulary.subset)
            tokens, hidden, newest = rows.next_tokens, rows.hidden, accepted.newest
            # Modules past `draft_len` draft nothing, but their caches must keep up.
            for module in range(modules):
                if module == modules - 1 >= step.draft_len:
                    draft_model.store(tokens, hidden, layout.cells, attn_metadata, module)
                    break
                hidden = draft_model(tokens, hidden, layout.cells, attn_metadata, module)
                if module < step.draft_len:
                    newest = chain.draw(vocabulary.head(hidden[layout.last_rows]))
                tokens = tokens.roll(-1).index_copy(0, layout.last_rows, newest)
            state = [(window, _last_states(rows, modules - 1))]
        return commit(accepted, chain.drafts(), attn_metadata, step, state)


def _last_states(rows: KeptRows, count: int) -> Tensor:
    """[B, count, hidden size]. Entries before the start of a sequence are never read."""
    ends = rows.layout.offsets[1:, None]
    return rows.hidden[(ends + torch.arange(-count, 0, device=ends.device)).clamp(min=0)]
