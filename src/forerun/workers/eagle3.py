"""EAGLE-3: Eagle on several of the target's layers. P-EAGLE: all its drafts in one pass."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import Eagle3DecodingConfig
from forerun.drafters import Eagle3Drafter
from forerun.host import Drafts, FeatureLayer, RowLayout, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.mtp_dynamic_tree import eagle_tree
from forerun.workers.mtp_eagle import catch_up, eagle_chain
from forerun.workers.registry import register_worker, stored_drafter


@register_worker(Eagle3DecodingConfig, load_drafter=stored_drafter("Eagle3"))
class Eagle3Worker(DraftingWorker):
    config: Eagle3DecodingConfig

    def __init__(self, config: Eagle3DecodingConfig) -> None:
        super().__init__(require_config(config, Eagle3DecodingConfig))

    def needs(self, draft_model: Eagle3Drafter) -> WorkerNeeds:
        needs, config = super().needs(draft_model), self.config
        has_levels = config.drafts_trees and not draft_model.is_parallel
        return replace(
            needs,
            feature_layers=_captured(config) or draft_model.wiring.feature_layers,
            draft_caches=len(draft_model.layers),
            lookahead_cells=(needs.max_depth - 1) * (config.tree_width if has_levels else 1),
            prefix_lookahead=1,
            takes_prices=has_levels,
        )

    def draft(self, step: DraftStep, drafter: Eagle3Drafter) -> Drafts | None:
        if drafter.is_parallel and step.draft_len:
            return _draw_independent(step, drafter.logits(_parallel_pass(step, drafter)))
        draw = eagle_tree if self.config.drafts_trees else eagle_chain
        return draw(step, drafter, drafter.logits, catch_up(step, drafter, drafter.project))


def _captured(config: Eagle3DecodingConfig) -> tuple[FeatureLayer, ...]:
    layers = set(config.eagle3_layers_to_capture or ())
    final: tuple[FeatureLayer, ...] = ("final",) if -1 in layers else ()
    return (*sorted(layers - {-1}), *final)


def _parallel_pass(step: DraftStep, drafter: Eagle3Drafter) -> Tensor:
    """Runs each request's kept rows and then its mask rows, whose cells the next step overwrites.

    Returns:
        [B, draft_len, hidden size], the states of the last kept row and of the mask rows.
    """
    rows, masks, batch = step.kept_rows(), step.draft_len - 1, len(step.slots)
    kept, device = rows.layout, step.slots.device
    step.attn.layout = layout = RowLayout(
        kept.slots,
        kept.offsets + masks * torch.arange(batch + 1, device=device),
        kept.starts,
        tuple(limit + masks for limit in kept.row_limits),
        kept.num_rows + masks * batch,
    )
    is_mask = layout.row_indices >= kept.row_counts[layout.requests]
    sources = (kept.offsets[layout.requests] + layout.row_indices).masked_fill(is_mask, 0)
    tokens, hidden = drafter.masked(rows.next_tokens[sources], rows.hidden[sources], is_mask)
    states = drafter(tokens, hidden, layout.cells, step.attn)
    return states[layout.last_rows[:, None] + torch.arange(-masks, 1, device=device)]


def _draw_independent(step: DraftStep, logits: Tensor) -> Drafts | None:
    """Draws from `logits` [B, draft_len, draft vocabulary], which no earlier draft changes."""
    if step.config.drafts_trees:
        levels = iter(logits[:, 1:].split(1, 1))
        return step.tree(logits[:, 0], lambda tokens, _: next(levels).expand(*tokens.shape, -1))
    chain = step.chain()
    for level in logits.unbind(1):
        chain.draw(level)
    return chain.drafts()
