"""Flash attention over pages. The query heads that share a KV head share a tile, and its reads."""

import triton
import triton.language as tl

from forerun.kernels.attention.triton_backend.addresses import pool_offsets
from forerun.kernels.attention.triton_backend.schedule import read_job
from forerun.kernels.attention.triton_backend.tree_mask import tree_allows

_LOG2_E = tl.constexpr(1.4426950408889634)
_HIDDEN = tl.constexpr(float("-inf"))
# A finite first maximum, so that a block that hides everything gives weights of 0 and not NaN.
_FLOOR = tl.constexpr(-1e30)


@triton.jit(
    do_not_specialize=(
        *("page_table", "table_stride", "num_words", "real_rows", "total_rows", "window", "causal"),
        "anchored",
    )
)
def paged_attention_kernel(
    jobs: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    packed_tree: tl.tensor,
    num_words: tl.tensor,
    queries: tl.tensor,
    queries_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor | None,
    value_strides: tl.tuple,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    real_rows: tl.tensor,
    total_rows: tl.tensor,
    sinks: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    window: tl.tensor | None,
    causal: tl.tensor,
    anchored: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_MAIN: tl.constexpr,
    KEY_TAIL: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program does one job for one KV head. Without `values`, the keys' main part serves.

    A tile that isn't split goes to `out`, [T, heads, Dv]. A split goes to `partials`,
    [programs, TILE, Dv], and `log_totals`, [programs, TILE], for `combine_splits_kernel`.
    """
    job, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    splits, split, first_item, first_row, num_rows, slot, start, tree_start = read_job(jobs, job)
    value_dims = tl.arange(0, VALUE_WIDTH)[None, :]
    in_value = value_dims < VALUE_SIZE

    # The jobs share out the padding rows, which nothing else would write.
    real_items, num_jobs = tl.load(real_rows).to(tl.int32) * GROUP, tl.num_programs(0) // KV_HEADS
    for first in range(real_items + job * 16, total_rows * GROUP, num_jobs * 16):
        padding = first + tl.arange(0, 16)[:, None].to(tl.int64)
        heads_before = (padding // GROUP * KV_HEADS + kv_head) * GROUP + padding % GROUP
        zeros = tl.zeros((16, VALUE_WIDTH), tl.float32).to(out.dtype.element_ty)
        is_padding = in_value & (padding < total_rows * GROUP)
        tl.store(out + heads_before * VALUE_SIZE + value_dims, zeros, is_padding)
    if splits == 0:
        return

    pages = page_table + slot.to(tl.int64) * table_stride
    items = first_item + tl.arange(0, TILE)
    # Items past the request's end repeat its last row, and are never stored.
    indices = tl.minimum(items // GROUP, num_rows - 1)
    rows, heads = first_row + indices, (kv_head * GROUP + items % GROUP).to(tl.int64)
    queries += (rows * queries_strides[0] + heads * queries_strides[1])[:, None]
    main_dims = tl.arange(0, KEY_MAIN)[None, :]
    query = tl.load(
        queries + main_dims.to(tl.int64) * queries_strides[2], main_dims < KEY_SIZE, 0.0
    )
    if KEY_TAIL > 0:
        tail_dims = KEY_MAIN + tl.arange(0, KEY_TAIL)[None, :]
        in_tail = tail_dims < KEY_SIZE
        query_tail = tl.load(queries + tail_dims.to(tl.int64) * queries_strides[2], in_tail, 0.0)

    # A row sees the cells from its first to its last, less those that the tree hides.
    last_cells = start + tl.where(causal != 0, indices, num_rows - 1)
    packed_tree += rows * (1 + num_words)
    if window is None:
        first_cells = tl.zeros((TILE,), tl.int32)
    else:
        first_cells = tl.maximum(start + tl.where(anchored != 0, 0, indices) - window + 1, 0)
        has_tree = tl.full((TILE,), num_words, tl.int32) > 0
        first_cells = tl.load(packed_tree, has_tree, first_cells).to(tl.int32)
    begin, end = tl.min(first_cells), tl.max(last_cells) + 1
    open_begin, open_end = tl.max(first_cells), tl.minimum(tl.min(last_cells) + 1, tree_start)

    aligned = begin // BLOCK * BLOCK
    span = (end - aligned + splits * BLOCK - 1) // (splits * BLOCK) * BLOCK
    split_begin = aligned + split * span

    best = tl.full((TILE,), _FLOOR, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    if sinks is not None:
        # A sink counts once, in the first split.
        sink = tl.maximum(tl.load(sinks + heads).to(tl.float32) * _LOG2_E, _FLOOR)
        best, total = tl.where(split == 0, sink, best), tl.where(split == 0, 1.0, total)
    weighted = tl.zeros((TILE, VALUE_WIDTH), tl.float32)
    for first in range(split_begin, tl.minimum(split_begin + span, end), BLOCK):
        cells = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        # Other cells may hold anything, and a weight of 0 wouldn't silence a NaN.
        is_live = (cells >= begin) & (cells < end)
        page = tl.load(pages + cells // PAGE_SIZE, is_live, 0)[:, None]
        place, is_live = (cells % PAGE_SIZE)[:, None], is_live[:, None]
        main = pool_offsets(key_strides, page, place, kv_head, main_dims)
        key = tl.load(keys + main, is_live & (main_dims < KEY_SIZE), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if KEY_TAIL > 0:
            tail = pool_offsets(key_strides, page, place, kv_head, tail_dims)
            key_tail = tl.load(keys + tail, is_live & in_tail, 0.0)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        if softcap is None:
            scores *= scale * _LOG2_E
        else:
            scores = _tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)

        # Most blocks are open to every row, and need no mask.
        if (first < open_begin) | (first + BLOCK > open_end):
            columns = cells[None, :]
            visible = (columns >= first_cells[:, None]) & (columns <= last_cells[:, None])
            visible &= tree_allows(packed_tree, num_words, tree_start, first, BLOCK)
            scores = tl.where(visible, scores, _HIDDEN)

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(weights, 1)
        if values is None:
            value = key
        else:
            channels = pool_offsets(value_strides, page, place, kv_head, value_dims)
            value = tl.load(values + channels, is_live & in_value, 0.0)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee"
        )

    is_real, is_empty = items < num_rows * GROUP, total == 0
    total = tl.where(is_empty, 1.0, total)
    result = weighted * (1.0 / total)[:, None]
    if splits == 1:
        elements = (rows * (KV_HEADS * GROUP) + heads)[:, None] * VALUE_SIZE + value_dims
        tl.store(out + elements, result.to(out.dtype.element_ty), is_real[:, None] & in_value)
    else:
        targets = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tl.store(log_totals + targets, tl.where(is_empty, _HIDDEN, best + tl.log2(total)), is_real)
        is_written = (is_real & ~is_empty)[:, None] & in_value
        tl.store(partials + targets[:, None] * VALUE_SIZE + value_dims, result, is_written)


@triton.jit
def combine_splits_kernel(
    jobs: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    tile_size: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages each item's splits by their softmax weights. A tile's jobs share its items out."""
    job, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    splits, split, first_item, first_row, num_rows, _, _, _ = read_job(jobs, job)
    if splits == 0:
        return
    indices, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_WIDTH)
    tiles = ((job - split + indices) * KV_HEADS + kv_head) * tile_size
    num_items = tl.minimum(num_rows * GROUP - first_item, tile_size)
    for place in range(split + splits * tl.program_id(1), num_items, splits * tl.num_programs(1)):
        sources, item = tiles + place, first_item + place
        logs = tl.load(log_totals + sources, indices < splits, _HIDDEN)
        weights = tl.exp2(logs - tl.max(logs))
        is_written = (logs != _HIDDEN)[:, None] & (dims < VALUE_SIZE)[None, :]
        results = tl.load(partials + sources[:, None] * VALUE_SIZE + dims[None, :], is_written, 0.0)
        result = (tl.sum(results * weights[:, None], 0) / tl.sum(weights)).to(out.dtype.element_ty)
        target = ((first_row + item // GROUP) * KV_HEADS + kv_head) * GROUP + item % GROUP
        tl.store(out + target * VALUE_SIZE + dims, result, dims < VALUE_SIZE)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -magnitude, magnitude)
