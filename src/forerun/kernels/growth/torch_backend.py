"""Growing a tree in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.growth.types import Frontier, Seedling
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.step import DraftTensors


def plant_tree(
    tokens: Tensor,
    slots: Tensor,
    ends: Tensor,
    temperatures: Tensor,
    min_temperature: float,
    width: int,
    suffix_size: int,
) -> Seedling:
    places = ends[:, None] + torch.arange(1 - suffix_size, 1, device=slots.device)
    suffix = tokens[slots[:, None], places.clamp(min=0)].masked_fill(places < 0, -1)
    zeros, ones = slots.new_zeros(len(slots), 1), temperatures.new_ones(len(slots), 1)
    root = Frontier(zeros, suffix[:, -1:], ones, zeros, suffix[:, None])
    scoring = temperatures[slots].clamp(min=min_temperature)
    return Seedling(root, ends + 1, scoring.repeat_interleave(width))


def add_level(
    candidates: DraftTensors, first: int, frontier: Frontier, tokens: Tensor, scores: Tensor
) -> Frontier:
    (batch, nodes), width = frontier.numbers.shape, tokens.shape[1]
    tokens, scores = tokens.view(batch, -1), scores.view(batch, -1)
    level = slice(first, first + nodes * width)
    candidates.tokens[:, level], candidates.survival[:, level] = tokens, scores
    candidates.parents[:, level].view(batch, nodes, width).copy_(frontier.numbers[..., None])
    best_scores, best = (each[:, :width] for each in scores.sort(descending=True, stable=True))
    sources, best_tokens = best // width, tokens.gather(1, best)
    earlier = select(frontier.suffixes[..., 1:], sources)
    suffixes = torch.cat([earlier, best_tokens[..., None]], dim=2)
    return Frontier(best + (first + 1), best_tokens, best_scores, sources, suffixes)


def prune_tree(candidates: DraftTensors, kept: Tensor) -> DraftTensors:
    tokens, parents, survival = (each.gather(1, kept) for each in candidates)
    new_rows = torch.arange(1, kept.shape[1] + 1, device=kept.device).expand_as(kept)
    rows = F.pad(torch.zeros_like(candidates.tokens).scatter(1, kept, new_rows), (1, 0))
    return DraftTensors(tokens.masked_fill(survival == 0, -1), rows.gather(1, parents), survival)


def extend_mask(
    slots: Tensor, starts: Tensor, ancestors: Tensor, sources: Tensor
) -> tuple[RowLayout, Tensor]:
    (batch, width), cached = sources.shape, ancestors.shape[1]
    itself = torch.eye(width, dtype=torch.bool, device=slots.device).expand(batch, -1, -1)
    inherited = select(ancestors.unflatten(0, (batch, -1)), sources)
    mask = TreeMask(starts, torch.cat([inherited, itself], dim=2).flatten(0, 1))
    positions = (starts + cached // width).repeat_interleave(width)
    return RowLayout.uniform(slots, starts + cached, width, mask), positions


def select(states: Tensor, sources: Tensor) -> Tensor:
    """Each node's row [B, F, D] of its parent level's `states` [B, F', D]."""
    return states.gather(1, sources[..., None].expand(-1, -1, states.shape[2]))
