"""Flash attention over pages. The query heads that share a KV head share a tile, and its reads."""

import triton
import triton.language as tl

from forerun.kernels.arguments import unspecialized
from forerun.kernels.attention.triton_backend.addresses import (
    CELL_NAMES,
    ROW_NAMES,
    pool_offsets,
    request_cells,
)
from forerun.kernels.attention.triton_backend.tiles import find_tile, request_rows
from forerun.kernels.attention.triton_backend.tree_mask import tree_allows

_LOG2_E = tl.constexpr(1.4426950408889634)
_HIDDEN = tl.constexpr(float("-inf"))
# A finite first maximum, so that a block that hides everything gives weights of 0 and not NaN.
_FLOOR = tl.constexpr(-1e30)
_NO_TREE = tl.constexpr(2**30)
_TREE = (*unspecialized("tree_starts"), "num_words")


@triton.jit(do_not_specialize=(*ROW_NAMES, *CELL_NAMES, *_TREE, "total_rows", "window", "causal"))
def paged_attention_kernel(
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    tree_starts: tl.tensor | None,
    tree_starts_strides: tl.tensor,
    packed_tree: tl.tensor | None,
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
    total_rows: tl.tensor,
    sinks: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    window: tl.tensor | None,
    causal: tl.tensor,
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
    MIN_BLOCKS: tl.constexpr,
) -> None:
    """One program attends one tile of one KV head's queries to one split of their cells.

    With one split it writes `out`, [T, heads, Dv]. With more it writes `partials`,
    [T, heads, splits, Dv], and `log_totals`, [T, heads, splits], for `combine_splits_kernel`.
    Without `values`, they are the first KEY_MAIN channels of the keys.
    """
    kv_head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    num_tiles = tl.num_programs(0) // KV_HEADS
    # A prompt's last tiles see the most cells, so they start first.
    tile = num_tiles - 1 - tl.program_id(0) // KV_HEADS
    value_dims = tl.arange(0, VALUE_WIDTH)[None, :]
    in_value = value_dims < VALUE_SIZE

    # The tiles share out the padding rows, which nothing else would write.
    if split == 0:
        real_items = tl.load(offsets + batch * offsets_strides).to(tl.int32) * GROUP
        for first in range(real_items + tile * 16, total_rows * GROUP, num_tiles * 16):
            padding = first + tl.arange(0, 16)[:, None].to(tl.int64)
            heads_before = (padding // GROUP * KV_HEADS + kv_head) * GROUP + padding % GROUP
            zeros = tl.zeros((16, VALUE_WIDTH), tl.float32).to(out.dtype.element_ty)
            is_padding = in_value & (padding < total_rows * GROUP)
            tl.store(out + heads_before * VALUE_SIZE + value_dims, zeros, is_padding)

    request, first_item = find_tile(tile, offsets, offsets_strides, batch, GROUP, TILE)
    if request == batch:
        return
    first_row, num_rows = request_rows(request, offsets, offsets_strides)
    pages, start = request_cells(
        request, slots, slots_strides, starts, starts_strides, page_table, table_stride
    )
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
    tree_start = _NO_TREE
    if packed_tree is not None:
        tree_start = tl.load(tree_starts + request * tree_starts_strides).to(tl.int32)
        packed_tree += rows * (1 + num_words)
    if window is None:
        first_cells = tl.zeros((TILE,), tl.int32)
    elif packed_tree is None:
        first_cells = tl.maximum(start + indices - window + 1, 0)
    else:
        first_cells = tl.load(packed_tree).to(tl.int32)
    begin, end = tl.min(first_cells), tl.max(last_cells) + 1
    open_begin, open_end = tl.max(first_cells), tl.minimum(tl.min(last_cells) + 1, tree_start)

    # Splits follow the live length, so a captured launch stays balanced as a sequence grows.
    aligned = begin // BLOCK * BLOCK
    span = tl.maximum((end - aligned + splits * BLOCK - 1) // (splits * BLOCK), MIN_BLOCKS) * BLOCK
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
            if packed_tree is not None:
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
    targets = (rows * (KV_HEADS * GROUP) + heads) * splits + split
    elements = targets[:, None] * VALUE_SIZE + value_dims
    if splits == 1:
        tl.store(out + elements, result.to(out.dtype.element_ty), is_real[:, None] & in_value)
    else:
        tl.store(log_totals + targets, tl.where(is_empty, _HIDDEN, best + tl.log2(total)), is_real)
        tl.store(partials + elements, result, (is_real & ~is_empty)[:, None] & in_value)


@triton.jit(do_not_specialize=("num_real_rows", "splits"))
def combine_splits_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_real_rows: tl.tensor,
    splits: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One program averages the splits of one head of one row, each by its share of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(num_real_rows):
        return
    target = row * tl.num_programs(1) + tl.program_id(1)
    indices, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_WIDTH)
    sources = target * splits + indices
    logs = tl.load(log_totals + sources, indices < splits, _HIDDEN)
    weights = tl.exp2(logs - tl.max(logs))
    is_written = (logs != _HIDDEN)[:, None] & (dims < VALUE_SIZE)[None, :]
    results = tl.load(partials + sources[:, None] * VALUE_SIZE + dims[None, :], is_written, 0.0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + target * VALUE_SIZE + dims, result.to(out.dtype.element_ty), dims < VALUE_SIZE)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -magnitude, magnitude)
