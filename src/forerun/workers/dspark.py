"""DSpark and DFlash: the target's features become the drafter's cache; one pass drafts a block."""

from dataclasses import replace

from torch import Tensor

from forerun.config import DFlashDecodingConfig, DSparkDecodingConfig
from forerun.drafters import DSparkDrafter
from forerun.host import Drafts, RowLayout, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.registry import register_worker, stored_drafter
from forerun.workers.tree import select


@register_worker(DFlashDecodingConfig, load_drafter=stored_drafter("DSpark"))
@register_worker(DSparkDecodingConfig, load_drafter=stored_drafter("DSpark"))
class DSparkWorker(DraftingWorker):
    def __init__(self, config: DSparkDecodingConfig) -> None:
        super().__init__(require_config(config, DSparkDecodingConfig))

    def needs(self, draft_model: DSparkDrafter) -> WorkerNeeds:
        return replace(
            super().needs(draft_model),
            draft_caches=len(draft_model.layers),
            lookahead_cells=draft_model.block.size,
            prefix_lookahead=0,
            takes_prices=self.config.drafts_trees,
        )

    def draft(self, step: DraftStep, drafter: DSparkDrafter) -> Drafts | None:
        rows = step.kept_rows()
        context = drafter.store_context(rows.hidden, rows.layout.cells, step.attn)
        if not step.draft_len:
            return None
        # The block's cells are overwritten by the next step's context.
        layout = RowLayout.uniform(step.slots, step.accepted.ends, drafter.block.size)
        step.attn.layout = layout
        newest_context = context[rows.layout.last_rows] if drafter.shortcut else None
        # Every row sees the whole block, so a shorter draft is cut only afterwards.
        block = drafter(step.accepted.newest, newest_context, layout.cells, step.attn)
        draw = _tree if self.config.drafts_trees else _chain
        return draw(step, drafter, block)


def _chain(step: DraftStep, drafter: DSparkDrafter, block: Tensor) -> Drafts | None:
    """Draws left to right from `block` [B, block size, hidden size]."""
    chain, tokens, steps = step.chain(), step.accepted.newest, []
    positions, state = drafter.begin(tokens, block, step.draft_len)
    has_confidence = drafter.confidence_head is not None
    for depth in range(step.draft_len):
        unbiased = positions.at(depth)
        steps.append(markov := drafter.condition(tokens, unbiased.hidden, state))
        tokens = chain.draw(drafter.logits(unbiased, markov), score=not has_confidence)
        state = markov.state
    return chain.drafts(drafter.confidences(positions.hidden, steps) if has_confidence else None)


def _tree(step: DraftStep, drafter: DSparkDrafter, block: Tensor) -> Drafts:
    """Nodes of one depth share that row of the block, and differ in their Markov bias."""
    anchors, depths = step.accepted.newest[:, None], iter(range(step.draft_len))
    positions, states = drafter.begin(anchors, block[:, :, None], step.draft_len)

    def expand(tokens: Tensor, sources: Tensor | None) -> Tensor:
        nonlocal states
        if states is not None and sources is not None:
            states = select(states, sources)
        unbiased = positions.at(next(depths))
        hidden = unbiased.hidden.expand(-1, tokens.shape[1], -1)
        markov = drafter.condition(tokens, hidden, states)
        states = markov.state
        return drafter.logits(unbiased._replace(hidden=hidden), markov)

    return step.tree(expand(anchors, None)[:, 0], expand)
