"""MTP Eagle with a dynamic tree: the one MTP layer expands several nodes at each depth."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import MTPDecodingConfig
from forerun.drafters import MTPDrafter
from forerun.host import Drafts, WorkerNeeds
from forerun.kernels.growth import extend_mask
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.mtp_eagle import EagleDrafter, catch_up
from forerun.workers.tree import select


class MTPEagleDynamicTreeWorker(DraftingWorker):
    config: MTPDecodingConfig

    def __init__(self, config: MTPDecodingConfig) -> None:
        super().__init__(require_config(config, MTPDecodingConfig, mode="dynamic_tree"))

    def needs(self, draft_model: MTPDrafter) -> WorkerNeeds:
        needs = super().needs(draft_model)
        lookahead = (needs.max_depth - 1) * self.config.tree_width
        return replace(
            needs, draft_caches=1, lookahead_cells=lookahead, prefix_lookahead=1, takes_prices=True
        )

    def draft(self, step: DraftStep, drafter: MTPDrafter) -> Drafts | None:
        return eagle_tree(step, drafter, drafter.vocabulary.head, catch_up(step, drafter))


def eagle_tree(
    step: DraftStep, drafter: EagleDrafter, head: Callable[[Tensor], Tensor], roots: Tensor
) -> Drafts | None:
    """Grows a tree from the states of `catch_up`. `head` gives a state's logits."""
    if not step.draft_len:
        return None
    hidden, levels = roots[:, None], TreeLevels(step, step.accepted.ends)

    def expand(tokens: Tensor, sources: Tensor) -> Tensor:
        nonlocal hidden
        positions, inputs = levels.descend(sources), select(hidden, sources).flatten(0, 1)
        hidden = drafter(tokens.flatten(), inputs, positions, step.attn).unflatten(0, tokens.shape)
        return head(hidden)

    return step.tree(head(roots), expand)


class TreeLevels:
    """Lays out a drafter's passes over a tree. The levels stay in its cache, one after another.

    Args:
        starts: [B], the cell and the position of the first level.
    """

    def __init__(self, step: DraftStep, starts: Tensor) -> None:
        self._step, self._starts = step, starts
        self._ancestors = starts.new_empty(len(starts), 0, dtype=torch.bool)

    def descend(self, sources: Tensor) -> Tensor:
        """Points attention at the children of `sources` [B, F]. Returns their positions [B * F]."""
        layout, positions = extend_mask(self._step.slots, self._starts, self._ancestors, sources)
        assert layout.tree is not None
        self._step.attn.layout, self._ancestors = layout, layout.tree.ancestors
        return positions
