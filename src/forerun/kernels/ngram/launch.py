"""Launchers of the n-gram kernels."""

from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.ngram import torch_backend


def ngram_lookup(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor
) -> tuple[Tensor, Tensor]:
    """Finds the longest end of each suffix that occurs in its request's history with a successor.

    Among equally long matches, the latest wins.

    Args:
        history: [slots, L] int64 token ids, with any row stride.
        slots: [B], each request's row of `history`.
        lengths: [B], how many of that row's tokens count; from 1 to L.
        suffixes: [B, S, n] int64, S suffixes per request, newest token last. -1 matches nothing.

    Returns:
        matched: [B, S] int64, how many tokens match; from 0 to n.
        successors: [B, S] int64, the index of the token after the match; 0 if there is none.
    """
    check_tensor("history", history, (None, None))
    check_tensor("suffixes", suffixes, (None, None, None))
    check_tensor("slots", slots, suffixes.shape[:1])
    check_tensor("lengths", lengths, slots.shape)
    return backend.choose(torch_backend, history).ngram_lookup(history, slots, lengths, suffixes)


def ngram_candidates(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor, line: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """`ngram_lookup`, as `score_children` takes it: each successor's token and weight, [B * S].

    Args:
        line: The slope and the intercept that give a weight, if above 0, from a match's length.
    """
    kernels = backend.choose(torch_backend, history)
    return kernels.ngram_candidates(history, slots, lengths, suffixes, line)
