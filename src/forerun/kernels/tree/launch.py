"""Launchers of the tree kernels."""

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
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
    check_tensor("temperatures", temperatures, logits.shape[:1], torch.float32)
    return backend.choose(torch_backend, logits).top_tokens(logits, temperatures, count)


def score_children(
    columns: Tensor,
    probabilities: Tensor,
    parent_scores: Tensor,
    target_ids: Tensor | None = None,
    ngram_candidates: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns `top_tokens` of R nodes into their children's tokens and path scores, each [R, W].

    Args:
        columns, probabilities: [R, W], best first.
        parent_scores: [R] float32.
        target_ids: The token of each column, if that isn't its index.
        ngram_candidates: A token [R] for each node, and the fraction [R] of the node's probability
            that moves to it. If it isn't a child yet, it takes the last one's place by beating it.
    """
    check_tensor("columns", columns, (None, None))
    check_tensor("probabilities", probabilities, columns.shape)
    check_tensor("parent_scores", parent_scores, columns.shape[:1])
    for each in ngram_candidates or ():
        check_tensor("ngram_candidates", each, parent_scores.shape)
    return backend.choose(torch_backend, columns).score_children(
        columns, probabilities, parent_scores, target_ids, ngram_candidates
    )


def best_nodes(scores: Tensor, count: int) -> Tensor:
    """The best candidates of each request, best first. A tie takes the lowest index.

    Args:
        scores: [B, C] float32, with no NaN.
        count: From 1 to C.

    Returns:
        [B, count] int64.
    """
    _check_choice("scores", scores, count, torch.float32)
    return backend.choose(torch_backend, scores).best_nodes(scores, count)


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """Which nodes each node of a forest descends from, itself included.

    Args:
        parents: [B, N] int64. Each node's parent, which precedes it, or -1 for a root.
        max_depth: No node lies more than this many edges below its root.

    Returns:
        [B, N, N] bool, true at [b, i, j] if j is i or an ancestor of i.
    """
    check_tensor("parents", parents, (None, None))
    if max_depth < 0:
        raise ValueError(f"max_depth must be at least 0, got {max_depth}")
    return backend.choose(torch_backend, parents).tree_ancestors(parents, max_depth)


def _check_choice(
    name: str, candidates: Tensor, count: int, dtype: torch.dtype | None = None
) -> None:
    check_tensor(name, candidates, (None, None), dtype)
    if not 1 <= count <= candidates.shape[1]:
        raise ValueError(f"count must be from 1 to {candidates.shape[1]}, got {count}")
