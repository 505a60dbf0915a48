"""The kernels that write cache cells."""

import triton
import triton.language as tl

from forerun.kernels.attention.triton_backend.tiles import (
    CELL_NAMES,
    ROW_NAMES,
    find_tile,
    pool_cells,
    request_cells,
    request_rows,
)


@triton.jit(do_not_specialize=(*ROW_NAMES, *CELL_NAMES))
def store_kv_kernel(
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    cache: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program stores one tile. WIDTH covers both head sizes."""
    request, first_item = find_tile(
        tl.program_id(0), offsets, offsets_stride, batch, KV_HEADS, TILE_SIZE
    )
    if request == batch:
        return
    first_row, num_rows = request_rows(request, offsets, offsets_stride)
    pages, start = request_cells(
        request, slots, slots_stride, starts, starts_stride, page_table, table_stride
    )
    items = first_item + tl.arange(0, TILE_SIZE)[:, None]
    indices, heads = items // KV_HEADS, (items % KV_HEADS).to(tl.int64)
    rows, is_real = first_row + indices, indices < num_rows
    dims = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    in_key, in_value = is_real & (dims < KEY_SIZE), is_real & (dims < VALUE_SIZE)
    keys += rows * key_strides[0] + heads * key_strides[1] + dims * key_strides[2]
    values += rows * value_strides[0] + heads * value_strides[1] + dims * value_strides[2]
    key, value = tl.load(keys, in_key), tl.load(values, in_value)
    cells = pool_cells(pages, start + indices, is_real, PAGE_SIZE)
    targets = cache + (cells * KV_HEADS + heads) * (KEY_SIZE + VALUE_SIZE) + dims
    tl.store(targets, key, in_key)
    tl.store(targets + KEY_SIZE, value, in_value)


@triton.jit(do_not_specialize=(*CELL_NAMES, "path", "path_stride", "rank_stride", "path_size"))
def move_path_kernel(
    slots: tl.tensor,
    slots_stride: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    path: tl.tensor,
    path_stride: tl.tensor,
    rank_stride: tl.tensor,
    path_size: tl.tensor,
    caches: tl.tensor,
    layer_stride: tl.tensor,
    CELL_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    INDICES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program moves WIDTH elements of each cell of one request's path, in one layer."""
    request = tl.program_id(0)
    pages, start = request_cells(
        request, slots, slots_stride, starts, starts_stride, page_table, table_stride
    )
    elements = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    layer = caches + tl.program_id(1).to(tl.int64) * layer_stride + elements
    path += request.to(tl.int64) * path_stride
    # A path ascends, so path[i] >= i: no group of indices overwrites the source of a later group.
    for first in range(0, path_size, INDICES):
        indices = first + tl.arange(0, INDICES)[:, None]
        rows = tl.load(path + indices * rank_stride, indices < path_size, -1).to(tl.int32)
        moves = rows > indices
        sources = pool_cells(pages, start + rows, moves, PAGE_SIZE)
        targets = pool_cells(pages, start + indices, moves, PAGE_SIZE)
        wanted = moves & (elements < CELL_SIZE)
        moved = tl.load(layer + sources * CELL_SIZE, wanted)
        tl.debug_barrier()  # within a group, one thread's target can be another's source
        tl.store(layer + targets * CELL_SIZE, moved, wanted)
