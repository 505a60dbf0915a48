"""Vanilla MTP: one module, with a cache of its own, for each draft position."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import MTPDecodingConfig
from forerun.drafters import MTPDrafter
from forerun.host import Drafts, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.rows import KeptRows


class MTPWorker(DraftingWorker):
    """Row i of module k joins module k - 1's state at i with the token at i + k + 1.

    A drafter that doesn't chain its states, as MiMo-V2's, gets the target's in every module.

    The last k rows of module k were made from drafts. Each step makes them again from what
    was really emitted, for which it keeps the target's last few states: the window.
    """

    def __init__(self, config: MTPDecodingConfig) -> None:
        super().__init__(require_config(config, MTPDecodingConfig, mode="vanilla"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        modules = self.config.max_depth
        return replace(super().needs(draft_model), draft_caches=modules, prefix_lookahead=modules)

    def draft(self, step: DraftStep, drafter: MTPDrafter) -> Drafts | None:
        modules, states = self.config.max_depth, step.hidden_states
        window = step.spec.requests.buffer("window", (modules - 1, states.shape[1]), states.dtype)
        rows, chain = step.kept_rows(window), step.chain()
        step.remember(window, _last_states(rows, modules - 1))
        layout, tokens, hidden = rows.layout, rows.next_tokens, rows.hidden
        newest = step.accepted.newest
        # Modules past `draft_len` draft nothing, but their caches must keep up.
        for module in range(modules):
            if module == modules - 1 >= step.draft_len:
                drafter.store(tokens, hidden, layout.cells, step.attn, module)
                break
            result = drafter(tokens, hidden, layout.cells, step.attn, module)
            if module < step.draft_len:
                newest = chain.draw(drafter.vocabulary.head(result[layout.last_rows]))
            hidden = result if drafter.chains_states else hidden
            tokens = tokens.roll(-1).index_copy(0, layout.last_rows, newest)
        return chain.drafts()


def _last_states(rows: KeptRows, count: int) -> Tensor:
    """[B, count, hidden size]. Entries before the start of a sequence are never read."""
    ends = rows.layout.offsets[1:, None]
    return rows.hidden[(ends + torch.arange(-count, 0, device=ends.device)).clamp(min=0)]
