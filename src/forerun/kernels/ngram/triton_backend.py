"""The n-gram lookup in Triton. docs/kernels.md describes its design."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided
from forerun.kernels.small import small_kernel

_TILE = tl.constexpr(1024)
_MAX_SPLITS = tl.constexpr(32)
_TOKENS_PER_TEST = tl.constexpr(4)


def ngram_lookup(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor
) -> tuple[Tensor, Tensor]:
    found = _search(history, slots, lengths, suffixes)
    matched, successors = (found.new_empty(found.shape[:2]) for _ in range(2))
    ngram_choose_kernel[matched.numel(),](
        found=found, matched=matched, successors=successors, splits=found.shape[2], num_warps=1
    )
    return matched, successors


def ngram_candidates(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor, line: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    found = _search(history, slots, lengths, suffixes)
    tokens = found.new_empty(found.shape[0] * found.shape[1])
    weights = torch.empty_like(tokens, dtype=torch.float32)
    ngram_candidate_kernel[found.shape[:2]](
        found=found,
        splits=found.shape[2],
        history=history,
        history_stride=history.stride(0),
        token_stride=history.stride(1),
        slots=slots.contiguous(),
        slope=line[0],
        intercept=line[1],
        tokens=tokens,
        weights=weights,
        num_warps=1,
    )
    return tokens, weights


def _search(history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor) -> Tensor:
    batch, num_suffixes, size = suffixes.shape
    splits = min(triton.cdiv(history.shape[1], _TILE.value), _MAX_SPLITS.value)
    found = history.new_empty(batch, num_suffixes, splits, dtype=torch.int64)
    ngram_search_kernel[batch, num_suffixes, splits](
        **strided(slots=slots, lengths=lengths),
        history=history,
        history_stride=history.stride(0),
        token_stride=history.stride(1),
        suffixes=suffixes,
        request_stride=suffixes.stride(0),
        suffix_stride=suffixes.stride(1),
        suffix_token_stride=suffixes.stride(2),
        size=size,
        found=found,
    )
    return found


@triton.jit(
    do_not_specialize=(
        *("history", "history_stride", "slots", "slots_strides", "lengths", "lengths_strides"),
        *("suffixes", "request_stride", "suffix_stride", "suffix_token_stride", "size"),
    )
)
def ngram_search_kernel(
    history: tl.tensor,
    history_stride: tl.tensor,
    token_stride: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    lengths: tl.tensor,
    lengths_strides: tl.tensor,
    suffixes: tl.tensor,
    request_stride: tl.tensor,
    suffix_stride: tl.tensor,
    suffix_token_stride: tl.tensor,
    size: tl.tensor,
    found: tl.tensor,
) -> None:
    """Finds one suffix's best match in one split of the tiles, as `matched << 32 | successor`."""
    request, suffix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    history += tl.load(slots + request * slots_strides).to(tl.int64) * history_stride
    length = tl.load(lengths + request * lengths_strides).to(tl.int32)
    suffixes += request * request_stride + suffix * suffix_stride

    best = tl.zeros((_TILE,), tl.int64)
    for first in range(split * _TILE, length, splits * _TILE):
        successors = first + tl.arange(0, _TILE).to(tl.int64)
        is_matching = successors < length
        matched = tl.zeros((_TILE,), tl.int32)
        back = 0
        # Most tiles stop matching at once. A few tokens per test let their loads overlap.
        while (back < size) & (tl.max(is_matching.to(tl.int32)) > 0):
            was_matching = is_matching
            for _ in tl.static_range(_TOKENS_PER_TEST):
                back += 1
                wanted = tl.load(suffixes + (size - back) * suffix_token_stride, back <= size, -1)
                wanted = tl.where(wanted < 0, -2, wanted)  # a history's -1 is no match either
                exists = was_matching & (successors >= back)
                tokens = tl.load(history + (successors - back) * token_stride, exists, -1)
                is_matching &= tokens == wanted
                matched += is_matching.to(tl.int32)
        best = tl.maximum(best, tl.where(matched > 0, matched.to(tl.int64) << 32 | successors, 0))
    tl.store(found + (request * tl.num_programs(1) + suffix) * splits + split, tl.max(best))


@triton.jit(do_not_specialize=("splits",))
def ngram_choose_kernel(
    found: tl.tensor, matched: tl.tensor, successors: tl.tensor, splits: tl.tensor
) -> None:
    suffix = tl.program_id(0).to(tl.int64)
    best = _best_split(found, suffix, splits)
    tl.store(matched + suffix, best >> 32)
    tl.store(successors + suffix, best.to(tl.int32))


@small_kernel
def ngram_candidate_kernel(
    found: tl.tensor,
    splits: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    token_stride: tl.tensor,
    slots: tl.tensor,
    slope: tl.tensor,
    intercept: tl.tensor,
    tokens: tl.tensor,
    weights: tl.tensor,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    suffix = request * tl.num_programs(1) + tl.program_id(1)
    best, text = (
        _best_split(found, suffix, splits),
        history + tl.load(slots + request) * history_stride,
    )
    tl.store(tokens + suffix, tl.load(text + best.to(tl.int32) * token_stride))
    tl.store(weights + suffix, tl.maximum(slope * (best >> 32).to(tl.float32) + intercept, 0.0))


@triton.jit
def _best_split(found: tl.tensor, suffix: tl.tensor, splits: tl.tensor) -> tl.tensor:
    indices = tl.arange(0, _MAX_SPLITS)
    return tl.max(tl.load(found + suffix * splits + indices, indices < splits, 0))
