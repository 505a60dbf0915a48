"""Turns a `TreeMask` into what attention can test cheaply: a bit per cell, and a first cell.

Each row's bits lie in 64-bit words that are aligned to cells, so that one word serves a whole
block of the attention loop. Word 0 is the one that holds the request's first tree cell.
"""

import triton
import triton.language as tl

from forerun.kernels.attention.triton_backend.tiles import ROW_NAMES, find_tile, request_rows

WORD = tl.constexpr(64)
_TREE = ("tree_starts", "tree_starts_stride", "ancestors", "row_stride", "node_stride", "num_nodes")


@triton.jit(
    do_not_specialize=(*ROW_NAMES, "starts", "starts_stride", *_TREE, "num_words", "window")
)
def pack_tree_kernel(
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batch: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    tree_starts: tl.tensor,
    tree_starts_stride: tl.tensor,
    ancestors: tl.tensor,
    row_stride: tl.tensor,
    node_stride: tl.tensor,
    num_nodes: tl.tensor,
    packed: tl.tensor,
    num_words: tl.tensor,
    window: tl.tensor | None,
    ROWS: tl.constexpr,
) -> None:
    """Fills `packed`, [T, 1 + words] int64: the first cell in each row's window, then its words."""
    request, first_index = find_tile(tl.program_id(0), offsets, offsets_stride, batch, 1, ROWS)
    if request == batch:
        return
    first_row, num_rows = request_rows(request, offsets, offsets_stride)
    indices = first_index + tl.arange(0, ROWS)
    is_real, indices = indices < num_rows, tl.minimum(indices, num_rows - 1)
    tree_start = tl.load(tree_starts + request * tree_starts_stride).to(tl.int32)
    ancestors += (first_row + indices)[:, None] * row_stride
    packed += (first_row + indices) * (1 + num_words)

    bits = tl.arange(0, WORD)[None, :]
    for word in range(num_words):
        nodes = word * WORD + bits - tree_start % WORD
        visible = _descends(ancestors, node_stride, num_nodes, nodes).to(tl.int64)
        tl.store(packed + 1 + word, tl.sum(visible << bits.to(tl.int64), 1), is_real)
    if window is not None:
        own_cells = tl.load(starts + request * starts_stride).to(tl.int32) + indices
        first_cells = _first_cells(own_cells, window, tree_start, ancestors, node_stride, num_nodes)
        tl.store(packed, first_cells, is_real)


@triton.jit
def tree_allows(
    packed: tl.tensor,
    num_words: tl.tensor,
    tree_start: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK], the bits of the aligned block at cell `first`. `packed` points to the rows."""
    first = tl.full(packed.shape, first, tl.int32)
    word = first // WORD - tree_start // WORD
    words = tl.load(packed + 1 + word, (word >= 0) & (word < num_words), -1) >> (first % WORD)
    return (words[:, None] >> tl.arange(0, BLOCK)[None, :]) & 1 != 0


@triton.jit
def _descends(
    ancestors: tl.tensor, node_stride: tl.tensor, num_nodes: tl.tensor, nodes: tl.tensor
) -> tl.tensor:
    """[rows, nodes], whether each row descends from each node. True outside the tree."""
    return tl.load(ancestors + nodes * node_stride, (nodes >= 0) & (nodes < num_nodes), 1) != 0


@triton.jit
def _first_cells(
    own_cells: tl.tensor,
    window: tl.tensor,
    tree_start: tl.tensor,
    ancestors: tl.tensor,
    node_stride: tl.tensor,
    num_nodes: tl.tensor,
) -> tl.tensor:
    """[rows], the cell of the oldest position in each row's window."""
    own_nodes = own_cells - tree_start
    depths = tl.zeros_like(own_cells)
    for first in range(0, tl.max(own_nodes) + 1, WORD):
        nodes = first + tl.arange(0, WORD)[None, :]
        descends = _descends(ancestors, node_stride, num_nodes, nodes)
        depths += tl.sum((descends & (nodes <= own_nodes[:, None])).to(tl.int32), 1)
    oldest = tl.maximum(tl.minimum(own_cells + 1, tree_start) + depths - window, 0)

    # Below the tree a position is its cell. A window that begins inside it drops some ancestors.
    dropped = oldest - tree_start
    seen, nodes_dropped = tl.zeros_like(own_cells), tl.zeros_like(own_cells)
    for first in range(0, tl.max(tl.where(dropped > 0, own_nodes, 0)), WORD):
        nodes = first + tl.arange(0, WORD)[None, :]
        counts = _descends(ancestors, node_stride, num_nodes, nodes).to(tl.int32)
        is_dropped = seen[:, None] + tl.cumsum(counts, 1) <= dropped[:, None]
        nodes_dropped += tl.sum(is_dropped.to(tl.int32), 1)
        seen += tl.sum(counts, 1)
    return tl.where(dropped > 0, tree_start + nodes_dropped, oldest)
