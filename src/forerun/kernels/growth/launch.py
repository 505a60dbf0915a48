"""Launchers of the kernels that grow a tree. They take each other's tensors, on trust."""

from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.growth import torch_backend
from forerun.kernels.growth.types import Frontier, Seedling
from forerun.kernels.layout import RowLayout
from forerun.kernels.step import DraftTensors


def plant_tree(
    tokens: Tensor,
    slots: Tensor,
    ends: Tensor,
    temperatures: Tensor,
    *,
    min_temperature: float,
    width: int,
    suffix_size: int,
) -> Seedling:
    """Starts a tree at position `ends` [B] of `tokens` [slots, L], with `temperatures` [slots]."""
    kernels = backend.choose(torch_backend, slots)
    return kernels.plant_tree(
        tokens, slots, ends, temperatures, min_temperature, width, suffix_size
    )


def add_level(
    candidates: DraftTensors, first: int, frontier: Frontier, tokens: Tensor, scores: Tensor
) -> Frontier:
    """Adds the frontier's children, and returns the W best of them. A tie takes the earlier.

    Args:
        candidates: [B, C], filled here from column `first`. Its parents are candidates' numbers.
        tokens, scores: [B * F, W], as `score_children` gives them.
    """
    kernels = backend.choose(torch_backend, tokens)
    return kernels.add_level(candidates, first, frontier, tokens, scores)


def prune_tree(candidates: DraftTensors, kept: Tensor) -> DraftTensors:
    """The drafts in the columns `kept` [B, N], which have their parents with them.

    A candidate that has no chance is no draft.
    """
    return backend.choose(torch_backend, kept).prune_tree(candidates, kept)


def extend_mask(
    slots: Tensor, starts: Tensor, ancestors: Tensor, sources: Tensor
) -> tuple[RowLayout, Tensor]:
    """Lays out a drafter's pass over one more level, cached after those before it.

    Args:
        starts: [B], the cell and the position of the first level.
        ancestors: [B * F', cached nodes] bool, the last level's mask. It has no columns at first.
        sources: [B, F], as in `Frontier`.

    Returns:
        The layout, and each row's position [B * F].
    """
    return backend.choose(torch_backend, slots).extend_mask(slots, starts, ancestors, sources)
