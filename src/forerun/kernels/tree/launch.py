"""Launchers of the tree kernels."""

from torch import Tensor

from forerun.kernels.tree import torch_backend


def top_tokens(logits: Tensor, temperatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens of each row, best first. A tie takes the lowest id.

    Args:
        logits: [R, V], raw. A NaN or infinite logit has probability 0.
        temperatures: [R] float32, above 0.
        count: At most V.

    Returns:
        tokens: [R, count] int64, distinct within a row.
        probabilities: [R, count] float32, the softmax at the row's temperature. Always finite.
    """
    return torch_backend.top_tokens(logits, temperatures, count)


def best_nodes(scores: Tensor, count: int) -> Tensor:
    """The best candidates of each request, best first. A tie takes the lowest index.

    Args:
        scores: [B, C] float32, with no NaN.
        count: At most C.

    Returns:
        [B, count] int64.
    """
    return torch_backend.best_nodes(scores, count)


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    """Which nodes each node of a forest descends from, itself included.

    Args:
        parents: [B, N] int64. Each node's parent, which precedes it, or -1 for a root.
        max_depth: No node lies more than this many edges below its root.

    Returns:
        [B, N, N] bool, true at [b, i, j] if j is i or an ancestor of i.
    """
    return torch_backend.tree_ancestors(parents, max_depth)
