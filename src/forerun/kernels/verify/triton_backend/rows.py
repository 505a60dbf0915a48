"""Reading a row of logits, and summarising it block by block."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.kernels.verify.batch import MAX_BIASED_TOKENS
from forerun.kernels.verify.triton_backend.arguments import Source
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.requests import Request, load_draft

_BIAS_STRIDE = tl.constexpr(3 * MAX_BIASED_TOKENS)


class Row(NamedTuple):
    request: Request
    node: tl.tensor
    depth: tl.tensor
    number: tl.tensor
    """The row's index in its tensor. Draft logits are never packed."""
    scale: tl.tensor
    unit: tl.tensor
    """The node's scratch memory."""
    summary: tl.tensor
    """Within it: each block's best logit, then each block's weight relative to that."""


@triton.jit
def open_rows(
    request: Request, node: tl.tensor, depth: tl.tensor, unit: tl.tensor, config: tl.constexpr
) -> tuple[Row, Row]:
    """The target's row at `node`, and the row that the draft after it was drawn from."""
    number, scale = tl.cast(node, tl.int64), request.scale
    target_summary, draft_summary = unit + config.target_summary_at, unit + config.draft_summary_at
    return (
        Row(request, node, depth, request.first_row + number, scale, unit, target_summary),
        Row(request, node, depth, number, scale, unit, draft_summary),
    )


@triton.jit
def read(
    source: Source,
    row: Row,
    tokens: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """The edited float32 logits of `tokens`, which lie in `first:end`; -inf past the last."""
    request, number = row.request, row.number
    start = source.logits + request.index * source.request_stride + number * source.row_stride
    exists = tokens < source.size
    columns = tokens
    if source.columns is not None:
        columns = tl.load(source.columns + tokens, exists, -1)
        exists = columns >= 0
    logits = tl.load(start + columns, exists, -float("inf")).to(tl.float32)

    # Masks are added, not assigned, so that they don't hide a NaN.
    if source.biases is not None:
        logits = _add_biases(source, row, logits, tokens, first, tl.minimum(end, source.size))
    if source.bitmask is not None:
        words = source.bitmask + request.index * source.mask_request_stride
        word = tl.load(words + number * source.mask_row_stride + (tokens >> 5), exists, 0)
        logits += tl.where((word >> (tokens & 31) & 1) != 0, 0.0, -float("inf"))
    if source.counts is not None:
        logits = _penalise(source, row, logits, tokens, config)
    return logits


@triton.jit
def read_one(source: Source, row: Row, token: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The logit of one token, which is not negative."""
    return read(source, row, token, token, token + 1, config)


@triton.jit
def read_block(source: Source, row: Row, block: tl.tensor, config: tl.constexpr) -> tl.tensor:
    first = block * BLOCK
    return read(source, row, first + tl.arange(0, BLOCK), first, first + BLOCK, config)


@triton.jit
def _add_biases(
    source: Source, row: Row, logits: tl.tensor, tokens: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    request = row.request
    entries = source.biases + request.slot * _BIAS_STRIDE
    entry, high = 0, request.num_biased
    while entry < high:
        middle = (entry + high) >> 1
        before = tl.load(entries + 3 * middle) < first
        entry, high = tl.where(before, middle + 1, entry), tl.where(before, high, middle)
    column = tl.where(request.position + row.depth < request.first_stop_position, 1, 2)
    token = tl.load(entries + 3 * entry, entry < request.num_biased, end)
    while token < end:
        bias = tl.load(entries + 3 * entry + column).to(tl.float32, bitcast=True)
        logits = tl.where(tokens == token, logits + bias, logits)
        entry += 1
        token = tl.load(entries + 3 * entry, entry < request.num_biased, end)
    return logits


@triton.jit
def _penalise(
    source: Source, row: Row, logits: tl.tensor, tokens: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    request = row.request
    if (request.repetition != 1) | (request.presence != 0) | (request.frequency != 0):
        # As TokenCounts keeps them: twice the count in the output, plus one if in the prompt.
        history = source.counts + request.slot * source.size
        counts = tl.load(history + tokens, tokens < source.size, 0)
        node = row.node
        while node > 0:
            token, node = load_draft(request, node - 1, config)
            counts += tl.where(tokens == token, 2, 0)
        factor = tl.where(counts > 0, request.repetition, 1.0)
        logits = tl.where(logits > 0, logits / factor, logits * factor)
        times = (counts >> 1).to(tl.float32)
        logits -= request.frequency * times + tl.where(times > 0, request.presence, 0.0)
    return logits


@triton.jit
def tile_span(
    size: tl.tensor, split: tl.tensor, splits: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first tile of one of a row's `splits`, and the one after its last."""
    tiles = (size + (config.tile * BLOCK - 1)) // (config.tile * BLOCK)
    length = (tiles + splits - 1) // splits
    return split * length, tl.minimum(split * length + length, tiles)


@triton.jit
def summarise(
    source: Source, row: Row, split: tl.tensor, splits: tl.tensor, config: tl.constexpr
) -> None:
    """Streams one split of the row into its summary. A NaN is recorded as a best logit of +inf."""
    # Every block's first quarter, then every block's second, and so on. A thread then holds
    # 32 logits of one block, and few values cross threads.
    pieces = tl.arange(0, 4 * config.tile)
    starts = pieces % config.tile * BLOCK + pieces // config.tile * (BLOCK // 4)
    offsets = starts[:, None] + tl.arange(0, BLOCK // 4)[None, :]
    first_tile, end_tile = tile_span(source.size, split, splits, config)
    for tile in tl.range(first_tile, end_tile, num_stages=3):
        blocks = tile * config.tile + tl.arange(0, config.tile)
        first = tile * config.tile * BLOCK
        logits = read(source, row, first + offsets, first, first + config.tile * BLOCK, config)
        logits = tl.reshape(logits, 4, config.tile, BLOCK // 4)
        if config.sampling:
            tops = tl.max(tl.max(logits, 0), 1)
            origins = tl.where(tops == -float("inf"), 0.0, tops)[:, None][None, :, :]
            sums = tl.sum(tl.sum(tl.exp2((logits - origins) * row.scale), 0), 1)
            tl.store(row.summary + config.blocks + blocks, sums, blocks < config.blocks)
            tops = tl.where(sums != sums, float("inf"), tops)
        else:
            tops = tl.max(tl.max(tl.where(logits != logits, float("inf"), logits), 0), 1)
        tl.store(row.summary + blocks, tops, blocks < config.blocks)


@triton.jit
def load_tops(source: Source, row: Row, config: tl.constexpr) -> tl.tensor:
    """Each block's best logit."""
    blocks = tl.arange(0, config.padded_blocks)
    return tl.load(row.summary + blocks, blocks * BLOCK < source.size, -float("inf"))


@triton.jit
def load_masses(
    source: Source, row: Row, tops: tl.tensor, best: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Each block's weight before truncation, where the logit `best` weighs 1."""
    blocks = tl.arange(0, config.padded_blocks)
    sums = tl.load(row.summary + config.blocks + blocks, blocks * BLOCK < source.size, 0.0)
    return sums * tl.exp2((tops - best) * row.scale)


@triton.jit
def is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")
