"""Turns a `TreeMask` into what attention can test cheaply: a bit per cell, and a first cell.

Each row's bits lie in 64-bit words that are aligned to cells, so that one word serves a whole
block of the attention loop. Word 0 is the one that holds the request's first tree cell.
"""

import triton
import triton.language as tl

from forerun.kernels.arguments import unspecialized
from forerun.kernels.attention.triton_backend.addresses import ROW_NAMES, find_row

WORD = tl.constexpr(64)
_TREE = ("ancestors", "row_stride", "node_stride", "num_nodes", "num_words", "window")


@triton.jit(do_not_specialize=(*ROW_NAMES, *unspecialized("starts", "tree_starts"), *_TREE))
def pack_tree_kernel(
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    batch: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tensor,
    tree_starts: tl.tensor,
    tree_starts_strides: tl.tensor,
    ancestors: tl.tensor,
    row_stride: tl.tensor,
    node_stride: tl.tensor,
    num_nodes: tl.tensor,
    packed: tl.tensor,
    num_words: tl.tensor,
    window: tl.tensor | None,
) -> None:
    """Fills `packed`, [T, 1 + words] int64: the first cell in each row's window, then its words."""
    row = tl.program_id(0).to(tl.int64)
    request, index = find_row(row, offsets, offsets_strides, batch)
    if request == batch:
        return
    tree_start = tl.load(tree_starts + request * tree_starts_strides).to(tl.int32)
    ancestors += row * row_stride
    packed += row * (1 + num_words)
    bits = tl.arange(0, WORD)
    for word in range(num_words):
        nodes = word * WORD + bits - tree_start % WORD
        visible = _descends(ancestors, node_stride, num_nodes, nodes).to(tl.int64)
        tl.store(packed + 1 + word, tl.sum(visible << bits.to(tl.int64)))
    if window is not None:
        cell = tl.load(starts + request * starts_strides).to(tl.int32) + index
        tl.store(packed, _first_cell(cell, window, tree_start, ancestors, node_stride, num_nodes))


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
    """Whether a row descends from each node. True outside the tree."""
    return tl.load(ancestors + nodes * node_stride, (nodes >= 0) & (nodes < num_nodes), 1) != 0


@triton.jit
def _first_cell(
    own_cell: tl.tensor,
    window: tl.tensor,
    tree_start: tl.tensor,
    ancestors: tl.tensor,
    node_stride: tl.tensor,
    num_nodes: tl.tensor,
) -> tl.tensor:
    """The cell of the oldest position in a row's window."""
    own_node, depth = own_cell - tree_start, 0
    for first in range(0, own_node + 1, WORD):
        nodes = first + tl.arange(0, WORD)
        descends = _descends(ancestors, node_stride, num_nodes, nodes)
        depth += tl.sum((descends & (nodes <= own_node)).to(tl.int32))
    oldest = tl.maximum(tl.minimum(own_cell + 1, tree_start) + depth - window, 0)

    # Below the tree a position is its cell. A window that begins inside it drops some ancestors.
    dropped, seen, nodes_dropped = oldest - tree_start, 0, 0
    for first in range(0, tl.where(dropped > 0, own_node, 0), WORD):
        nodes = first + tl.arange(0, WORD)
        counts = _descends(ancestors, node_stride, num_nodes, nodes).to(tl.int32)
        nodes_dropped += tl.sum((seen + tl.cumsum(counts, 0) <= dropped).to(tl.int32))
        seen += tl.sum(counts)
    return tl.where(dropped > 0, tree_start + nodes_dropped, oldest)
