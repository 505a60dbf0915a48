"""DSpark: the target's features become the drafter's cache, and one pass drafts a whole block."""

from dataclasses import replace

from torch import Tensor

from forerun.config import DSparkDecodingConfig
from forerun.drafters import DSparkDrafter
from forerun.host import Drafts, RowLayout, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.registry import register_worker, stored_drafter
from forerun.workers.tree import select


@register_worker(DSparkDecodingConfig, load_drafter=stored_drafter("DSpark"))
class DSparkWorker(DraftingWorker):
    def __init__(self, config: DSparkDecodingConfig) -> None:
        super().__init__(require_config(config, DSparkDecodingConfig))

    def needs(self, draft_model: DSparkDrafter) -> WorkerNeeds:
        return replace(
            super().needs(draft_model),
            feature_layers=draft_model.feature_layers,
            draft_caches=len(draft_model.layers),
            lookahead_cells=draft_model.block.size,
            prefix_lookahead=0,
        )

    def draft(self, step: DraftStep, drafter: DSparkDrafter) -> Drafts | None:
        rows = step.kept_rows()
        context = drafter.store_context(rows.hidden, rows.layout.cells, step.attn)
        if not step.draft_len:
            return None
        # The block's cells are overwritten by the next step's context.
        layout = RowLayout.uniform(step.slots, step.accepted.ends, drafter.block.size)
        step.attn.layout = layout
        newest_context = context[rows.layout.last_rows]
        # Every row sees the whole block, so a shorter draft is cut only afterwards.
        block = drafter(step.accepted.newest, newest_context, layout.cells, step.attn)
        draw = _tree if self.config.drafts_trees else _chain
        return draw(step, drafter, block[:, : step.draft_len])


def _chain(step: DraftStep, drafter: DSparkDrafter, block: Tensor) -> Drafts | None:
    """Draws left to right from `block` [B, draft_len, hidden size]."""
    chain, unbiased = step.chain(), drafter.unbiased(block)
    tokens, state = step.accepted.newest, drafter.first_state(block[:, 0])
    for depth in range(step.draft_len):
        markov = drafter.follow(tokens, block[:, depth], state)
        confidence, state = drafter.confidence(markov, depth), markov.state
        tokens = chain.draw(drafter.logits(unbiased[:, depth], markov), confidence)
    return chain.drafts()


def _tree(step: DraftStep, drafter: DSparkDrafter, block: Tensor) -> Drafts:
    """Nodes of one depth share that row of the block, and differ in their Markov bias."""
    levels = zip(block.split(1, 1), drafter.unbiased(block).split(1, 1), strict=True)
    states = drafter.first_state(block[:, :1])

    def expand(tokens: Tensor, sources: Tensor) -> Tensor:
        nonlocal states
        hidden, unbiased = next(levels)
        hidden = hidden.expand(-1, tokens.shape[1], -1)
        markov = drafter.follow(tokens, hidden, select(states, sources))
        states = markov.state
        return drafter.logits(unbiased, markov)

    anchors = step.accepted.newest[:, None]
    return step.tree(expand(anchors, anchors * 0)[:, 0], expand)
