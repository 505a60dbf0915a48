"""Launchers of the kernels that draft with no model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.lookup import torch_backend
from forerun.kernels.lookup.pool import CANDIDATES, ENTRY_SIZE, PARENT_BITS, ScoredRows, buckets_of

MAX_WIDTH = 2**PARENT_BITS
MAX_MATCH = 64


def likeliest_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The best tokens of each row of `logits` [R, V], for `ScoredRows`.

    Returns:
        tokens: [R, CANDIDATES] int64, best first. A tie takes the lowest id.
        probabilities: [R, CANDIDATES] float32, the softmax over those alone. A NaN or infinite
            logit has probability 0.
    """
    check_tensor("logits", logits, (None, None))
    if (missing := CANDIDATES - logits.shape[1]) > 0:
        logits = F.pad(logits, (0, missing), value=-torch.inf)
    return backend.choose(torch_backend, logits).likeliest_tokens(logits)


def recycle(pools: Tensor, history: Tensor, slots: Tensor, ends: Tensor, rows: ScoredRows) -> None:
    """Averages each row into the entries of its last 0, 1, 2 and 3 tokens, in place.

    Of the rows that want one entry, the first accepted one gets it, or else the first. A second
    call with the same arguments changes nothing.

    Args:
        pools: [slots, *pool_shape] int32, contiguous and zero at first; or [1, ...] for all.
        history: [slots, L] int64 token ids, below 2 ** 24, with any row stride.
        slots: [B], each request's row of `history`.
        ends: [B], the index there of each request's newest token.
    """
    _check_requests(pools, history, slots, ends)
    check_tensor("tokens", rows.tokens, (None, CANDIDATES))
    check_tensor("probabilities", rows.probabilities, rows.tokens.shape, torch.float32)
    check_tensor("offsets", rows.offsets, slots.shape)
    check_tensor("drafts", rows.drafts, (len(slots), None))
    check_tensor("parents", rows.parents, rows.drafts.shape)
    check_tensor("path", rows.path, (len(slots), None))
    check_tensor("lengths", rows.lengths, slots.shape)
    backend.choose(torch_backend, pools).recycle(pools, history, slots, ends, rows)


def grow_ngram_tree(
    pools: Tensor,
    history: Tensor,
    slots: Tensor,
    ends: Tensor,
    *,
    depth: int,
    width: int,
    size: int,
    longest_match: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps the `width` likeliest nodes of each level, and then the `size` likeliest of those.

    A node's candidates are those of its entries in the pool, where the empty context's stands in
    for a missing one of one token; and the successors of up to eight matches in its request's
    text: the longest, then latest, at each index modulo eight. `recycle` explains the tensors.

    Returns:
        The tokens, parents and survival of `Drafts`, each [B, size].
    """
    _check_requests(pools, history, slots, ends)
    limits = ("width", width, MAX_WIDTH), ("size", size, depth * width)
    for name, value, most in (*limits, ("longest_match", longest_match, MAX_MATCH)):
        if not 1 <= value <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {value}")
    return backend.choose(torch_backend, pools).grow_ngram_tree(
        pools, history, slots, ends, depth, width, size, longest_match
    )


def _check_requests(pools: Tensor, history: Tensor, slots: Tensor, ends: Tensor) -> None:
    check_tensor("history", history, (None, None))
    check_tensor("pools", pools, (None, None, ENTRY_SIZE), torch.int32)
    if len(pools) not in (1, len(history)) or buckets_of(pools) < 1 or not pools.is_contiguous():
        raise ValueError("pools must be contiguous, with one pool for each slot or one for all")
    check_tensor("slots", slots, (None,))
    check_tensor("ends", ends, slots.shape)
