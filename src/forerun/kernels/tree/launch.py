"""Launchers of the tree kernels."""

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.tree import torch_backend


def top_tokens(logits: Tensor, temperatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens of each row, best first. A tie takes the lowest id.

    Args:
        logits: [R, V], raw. A NaN or infinite logit has probability 0.
        temperatures: [R] float32, above 0.
        count: From 1 to V.

    Returns:
        tokens: [R, count] int64, distinct within a row.
        probabilities: [R, count] float32, the softmax at the row's temperature. Always finite.
    """
    _check_choice("logits", logits, count)
    if temperatures.shape != logits.shape[:1]:
        raise ValueError(f"got temperatures {list(temperatures.shape)} for {len(logits)} rows")
    if temperatures.dtype != torch.float32:
        raise TypeError(f"temperatures must be torch.float32, got {temperatures.dtype}")
    return backend.choose(torch_backend, logits).top_tokens(logits, temperatures, count)


def score_children(
    columns: Tensor,
    chances: Tensor,
    parent_scores: Tensor,
    target_ids: Tensor | None = None,
    grafts: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns `top_tokens` of R nodes into their children's tokens and path scores, each [R, W].

    Args:
        columns, chances: [R, W], best first.
        parent_scores: [R] float32.
        target_ids: The token of each column, if that isn't its index.
        grafts: A token [R] for each node, and the share [R] of the node's probability that moves
            to it. If it isn't a child yet, it takes the last one's place by beating it.
    """
    shapes = [parent_scores.shape, *(each.shape for each in grafts or ())]
    if columns.ndim != 2 or chances.shape != columns.shape or set(shapes) != {columns.shape[:1]}:
        raise ValueError(
            f"children {list(columns.shape)} and {list(chances.shape)} don't fit nodes {shapes}"
        )
    return backend.choose(torch_backend, columns).score_children(
        columns, chances, parent_scores, target_ids, grafts
    )


def best_nodes(scores: Tensor, count: int) -> Tensor:
    """The best candidates of each request, best first. A tie takes the lowest index.

    Args:
        scores: [B, C] float32, with no NaN.
        count: From 1 to C.

    Returns:
        [B, count] int64.
    """
    _check_choice("scores", scores, count)
    if scores.dtype != torch.float32:
        raise TypeError(f"scores must be torch.float32, got {scores.dtype}")
    return backend.choose(torch_backend, scores).best_nodes(scores, count)


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """Which nodes each node of a forest descends from, itself included.

    Args:
        parents: [B, N] int64. Each node's parent, which precedes it, or -1 for a root.
        max_depth: No node lies more than this many edges below its root.

    Returns:
        [B, N, N] bool, true at [b, i, j] if j is i or an ancestor of i.
    """
    if parents.ndim != 2:
        raise ValueError(f"parents must have 2 dimensions, got {list(parents.shape)}")
    if max_depth < 0:
        raise ValueError(f"max_depth must be at least 0, got {max_depth}")
    return backend.choose(torch_backend, parents).tree_ancestors(parents, max_depth)


def _check_choice(name: str, candidates: Tensor, count: int) -> None:
    if candidates.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions, got {list(candidates.shape)}")
    if not 1 <= count <= candidates.shape[1]:
        raise ValueError(f"count must be from 1 to {candidates.shape[1]}, got {count}")
