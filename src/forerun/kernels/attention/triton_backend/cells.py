"""The kernels that write cache cells."""

import triton
import triton.language as tl

from forerun.kernels.attention.triton_backend.addresses import (
    CELL_NAMES,
    ROW_NAMES,
    find_row,
    pool_offsets,
    request_cells,
)

_MOVED_ROWS = tl.constexpr(8)


@triton.jit(do_not_specialize=(*ROW_NAMES, *CELL_NAMES))
def store_kv_kernel(
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    sources: tl.tuple,
    source_strides: tl.tuple,
    pools: tl.tuple,
    pool_strides: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program stores HEADS heads of one row: its keys, and its values if they are given."""
    row = tl.program_id(0).to(tl.int64)
    request, index = find_row(row, offsets, offsets_strides, batch)
    if request == batch:
        return
    pages, start = request_cells(
        request, slots, slots_strides, starts, starts_strides, page_table, table_stride
    )
    cell = start + index
    page = tl.load(pages + cell // PAGE_SIZE)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]).to(tl.int64)
    dims = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    for half in tl.static_range(len(pools)):
        inside = (heads < KV_HEADS) & (dims < (VALUE_SIZE if half else KEY_SIZE))
        strides = source_strides[half]
        source = sources[half] + row * strides[0] + heads * strides[1] + dims * strides[2]
        target = pool_offsets(pool_strides[half], page, cell % PAGE_SIZE, heads, dims)
        tl.store(pools[half] + target, tl.load(source, inside), inside)


@triton.jit(do_not_specialize=(*CELL_NAMES, "path", "path_stride", "index_stride", "path_size"))
def move_path_kernel(
    slots: tl.tensor,
    slots_strides: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    path: tl.tensor,
    path_stride: tl.tensor,
    index_stride: tl.tensor,
    path_size: tl.tensor,
    stacks: tl.tuple,
    layer_stride: tl.tensor,
    pool_strides: tl.tuple,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program moves WIDTH elements of each cell of one request's path, in one pool."""
    request = tl.program_id(0)
    pages, start = request_cells(
        request, slots, slots_strides, starts, starts_strides, page_table, table_stride
    )
    pool = stacks[0]
    for stack in tl.static_range(1, len(stacks)):
        pool = tl.where(tl.program_id(1) % len(stacks) == stack, stacks[stack], pool)
    pool += (tl.program_id(1) // len(stacks)).to(tl.int64) * layer_stride
    elements = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    heads, dims = elements // HEAD_SIZE, elements % HEAD_SIZE
    path += request.to(tl.int64) * path_stride
    # A path ascends, so path[i] >= i: no group of indices overwrites the source of a later group.
    for first in range(0, path_size, _MOVED_ROWS):
        indices = first + tl.arange(0, _MOVED_ROWS)[:, None]
        rows = tl.load(path + indices * index_stride, indices < path_size, -1).to(tl.int32)
        moves, sources, targets = rows > indices, start + rows, start + indices
        source_pages = tl.load(pages + sources // PAGE_SIZE, moves, 0)
        target_pages = tl.load(pages + targets // PAGE_SIZE, moves, 0)
        sources = pool_offsets(pool_strides, source_pages, sources % PAGE_SIZE, heads, dims)
        targets = pool_offsets(pool_strides, target_pages, targets % PAGE_SIZE, heads, dims)
        wanted = moves & (elements < KV_HEADS * HEAD_SIZE)
        moved = tl.load(pool + sources, wanted)
        tl.debug_barrier()  # within a group, one thread's target can be another's source
        tl.store(pool + targets, moved, wanted)
