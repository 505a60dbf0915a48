"""MTP Eagle: one MTP layer with one cache, fed its own output to draft a chain."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from forerun.config import MTPDecodingConfig
from forerun.drafters import Eagle3Drafter, MTPDrafter
from forerun.host import Drafts, RowLayout, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep

EagleDrafter = MTPDrafter | Eagle3Drafter


class MTPEagleWorker(DraftingWorker):
    def __init__(self, config: MTPDecodingConfig) -> None:
        super().__init__(require_config(config, MTPDecodingConfig, mode="eagle"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        needs = super().needs(draft_model)
        return replace(
            needs, draft_caches=1, lookahead_cells=needs.max_depth - 1, prefix_lookahead=1
        )

    def draft(self, step: DraftStep, drafter: MTPDrafter) -> Drafts | None:
        return eagle_chain(step, drafter, drafter.vocabulary.head, catch_up(step, drafter))


def catch_up(
    step: DraftStep, drafter: EagleDrafter, project: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Adds the kept rows to the drafter's cache.

    Args:
        project: Turns the target's states into the drafter's input, if they aren't that already.

    Returns:
        [B, hidden size], the state of each last row; or no rows, if the step drafts nothing.
    """
    rows = step.kept_rows()
    hidden = project(rows.hidden) if project else rows.hidden
    inputs = rows.next_tokens, hidden, rows.layout.cells, step.attn
    if not step.draft_len:
        drafter.store(*inputs)
        return hidden[:0]
    return drafter(*inputs)[rows.layout.last_rows]


def eagle_chain(
    step: DraftStep, drafter: EagleDrafter, head: Callable[[Tensor], Tensor], hidden: Tensor
) -> Drafts | None:
    """Drafts on from the states of `catch_up`. `head` gives a state's logits."""
    chain = step.chain()
    for depth in range(step.draft_len):
        tokens = chain.draw(head(hidden))
        if depth + 1 < step.draft_len:
            positions = chain.positions[depth]
            step.attn.layout = RowLayout.uniform(step.slots, positions, 1)
            hidden = drafter(tokens, hidden, positions, step.attn)
    return chain.drafts()
