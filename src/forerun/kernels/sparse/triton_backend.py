"""Sparse attention in Triton. A row's heads share a tile, since no two rows share a selection."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels import devices

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SCORED_SPAN = 256  # entries for each program
_MAX_SPLITS, _MIN_SPLIT = 16, 64
_LOG2_E = tl.constexpr(1.4426950408889634)
_HIDDEN = tl.constexpr(float("-inf"))
# A finite first maximum, so that hiding everything gives weights of 0 and not NaN.
_FLOOR = tl.constexpr(-1e30)


def score_entries(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    page_table: Tensor,
    slots: Tensor,
    counts: Tensor,
    page_size: int,
    ratio: int,
    spacing: int,
    width: int,
) -> Tensor:
    num_rows, heads, size = queries.shape
    is_narrow = _is_narrow(queries)
    scores = queries.new_full((num_rows, width), -torch.inf, dtype=torch.float32)
    score_entries_kernel[num_rows, triton.cdiv(width, _SCORED_SPAN)](
        queries=queries.contiguous(),
        weights=weights.contiguous(),
        keys=keys,
        keys_strides=keys.stride(),
        page_table=page_table,
        table_stride=page_table.stride(0),
        slots=slots.contiguous(),
        counts=counts.contiguous(),
        scores=scores,
        width=width,
        PAGE_SIZE=page_size,
        RATIO=ratio,
        SPACING=spacing,
        HEADS=heads,
        SIZE=size,
        TILE=_cover(heads),
        WIDTH=_cover(size),
        BLOCK=64 if is_narrow else 16,
        SPAN=_SCORED_SPAN,
        num_warps=4 if is_narrow else 8,
        num_stages=3 if is_narrow else 1,
        enable_fp_fusion=True,
    )
    return scores


def sparse_attention(
    queries: Tensor,
    sources: Sequence[tuple[Tensor, Tensor, Tensor]],
    value_size: int,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    num_rows, heads, size = queries.shape
    queries, is_narrow = queries.contiguous(), _is_narrow(queries)
    # True float32 products don't run on tensor cores, and hold their operands in registers.
    tile, block = (min(_cover(heads), 32), 32) if is_narrow else (16, 16)
    tiles = triton.cdiv(heads, tile)
    # A small batch splits each selection, to fill the GPU.
    most = min(devices.limits(queries.device).multiprocessors // (num_rows * tiles), _MAX_SPLITS)
    splits = [max(min(most, places.shape[1] // _MIN_SPLIT), 1) for _, places, _ in sources]
    partials = queries.new_empty(num_rows, heads, sum(splits), value_size)
    log_totals = queries.new_empty(partials.shape[:3], dtype=torch.float32)
    common = {
        "partials": partials,
        "log_totals": log_totals,
        "num_splits": sum(splits),
        "HEADS": heads,
        "VALUE_SIZE": value_size,
        "VALUE_WIDTH": _cover(value_size),
        "enable_fp_fusion": True,
    }
    for index, (pool, places, counts) in enumerate(sources):
        attend_selection_kernel[num_rows * tiles, splits[index]](
            **common,
            queries=queries,
            pool=pool,
            pool_strides=pool.stride(),
            places=places.contiguous(),
            width=places.shape[1],
            counts=counts.contiguous(),
            first_split=sum(splits[:index]),
            scale=float(scale),
            SIZE=size,
            TAIL=_cover(size - value_size) if size > value_size else 0,
            TILE=tile,
            BLOCK=block,
            num_warps=8,
            num_stages=2,
        )
    out = queries.new_empty(num_rows, heads, value_size)
    sinks = None if sinks is None else sinks.contiguous()
    combine_selections_kernel[num_rows * heads,](**common, sinks=sinks, out=out, num_warps=2)
    return out


def _is_narrow(queries: Tensor) -> bool:
    if queries.dtype not in _DTYPES:
        raise TypeError(f"Triton attention takes one of {_DTYPES}, got {queries.dtype}")
    return queries.itemsize == 2


def _cover(size: int) -> int:
    """The smallest side of a product that holds `size`."""
    return max(16, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=("page_table", "table_stride", "slots", "counts", "width"))
def score_entries_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    keys_strides: tl.tuple,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    SPACING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One program scores a span of one row's entries. It writes nothing past the row's count."""
    row, begin = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    count = tl.load(counts + row).to(tl.int32)
    if begin >= count:
        return
    pages = page_table + tl.load(slots + row).to(tl.int64) * table_stride
    heads, dims = tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    items, is_head = row * HEADS + heads, heads < HEADS
    query = tl.load(queries + items[:, None] * SIZE + dims, is_head[:, None] & (dims < SIZE), 0.0)
    weight = tl.load(weights + items, is_head, 0.0).to(tl.float32)
    for first in range(begin, tl.minimum(begin + SPAN, count), BLOCK):
        entries = first + tl.arange(0, BLOCK)
        is_live, cells = entries < count, entries * RATIO + (RATIO - 1)
        page = tl.load(pages + cells // PAGE_SIZE, is_live, 0).to(tl.int64)
        places = (page * PAGE_SIZE + cells % PAGE_SIZE) // SPACING
        channels = places[:, None] * keys_strides[0] + dims * keys_strides[1]
        key = tl.load(keys + channels, is_live[:, None] & (dims < SIZE), 0.0)
        by_head = tl.maximum(tl.dot(key, tl.trans(query), input_precision="ieee"), 0.0)
        tl.store(scores + row * width + entries, tl.sum(by_head * weight[None, :], 1), is_live)


@triton.jit(do_not_specialize=("places", "width", "counts", "first_split", "num_splits"))
def attend_selection_kernel(
    queries: tl.tensor,
    pool: tl.tensor,
    pool_strides: tl.tuple,
    places: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    first_split: tl.tensor,
    num_splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program attends a tile of a row's heads to one split of the row's selection.

    It writes `partials` [T, heads, splits, Dv], and their `log_totals` [T, heads, splits].
    """
    tiles: tl.constexpr = (HEADS + TILE - 1) // TILE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    heads = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    items, is_head = row * HEADS + heads, heads < HEADS
    dims = tl.arange(0, VALUE_WIDTH)[None, :]
    queries += items[:, None] * SIZE
    query = tl.load(queries + dims, is_head[:, None] & (dims < VALUE_SIZE), 0.0)
    if TAIL > 0:
        tail_dims = VALUE_SIZE + tl.arange(0, TAIL)[None, :]
        query_tail = tl.load(queries + tail_dims, is_head[:, None] & (tail_dims < SIZE), 0.0)

    count = tl.load(counts + row).to(tl.int32)
    span = tl.cdiv(count, tl.num_programs(1) * BLOCK) * BLOCK
    begin = tl.program_id(1) * span
    best = tl.full((TILE,), _FLOOR, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    weighted = tl.zeros((TILE, VALUE_WIDTH), tl.float32)
    for first in range(begin, tl.minimum(begin + span, count), BLOCK):
        columns = first + tl.arange(0, BLOCK)
        is_live = columns < count
        place = tl.load(places + row * width + columns, is_live, 0).to(tl.int64)
        keys = pool + place[:, None] * pool_strides[0]
        value = tl.load(keys + dims * pool_strides[1], is_live[:, None] & (dims < VALUE_SIZE), 0.0)
        scores = tl.dot(query, tl.trans(value), input_precision="ieee")
        if TAIL > 0:
            in_tail = is_live[:, None] & (tail_dims < SIZE)
            key_tail = tl.load(keys + tail_dims * pool_strides[1], in_tail, 0.0)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores = tl.where(is_live[None, :], scores * (scale * _LOG2_E), _HIDDEN)
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )

    # An empty split gives zeros, with the weight of `_FLOOR`.
    total = tl.where(total == 0, 1.0, total)
    targets = items * num_splits + first_split + tl.program_id(1)
    tl.store(log_totals + targets, best + tl.log2(total), is_head)
    result = (weighted * (1.0 / total)[:, None]).to(partials.dtype.element_ty)
    is_stored = is_head[:, None] & (dims < VALUE_SIZE)
    tl.store(partials + targets[:, None] * VALUE_SIZE + dims, result, is_stored)


@triton.jit(do_not_specialize=("num_splits",))
def combine_selections_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """Averages one head's splits of one row, and its sink, by their softmax weights."""
    item, dims = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE_WIDTH)
    best = tl.full((), _FLOOR, tl.float32)
    if sinks is not None:
        best = tl.maximum(tl.load(sinks + item % HEADS).to(tl.float32) * _LOG2_E, best)
    total = tl.full((), 1.0, tl.float32)
    weighted = tl.zeros((VALUE_WIDTH,), tl.float32)
    for split in range(num_splits):
        source = item * num_splits + split
        log_total = tl.load(log_totals + source)
        new_best = tl.maximum(best, log_total)
        weight, decay = tl.exp2(log_total - new_best), tl.exp2(best - new_best)
        partial = tl.load(partials + source * VALUE_SIZE + dims, dims < VALUE_SIZE, 0.0)
        weighted = weighted * decay + partial.to(tl.float32) * weight
        best, total = new_best, total * decay + weight
    result = (weighted / total).to(out.dtype.element_ty)
    tl.store(out + item * VALUE_SIZE + dims, result, dims < VALUE_SIZE)
