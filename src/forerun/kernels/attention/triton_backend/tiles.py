"""How programs find their share of a ragged batch, and its cells in the pool.

An item is one head of one row, with the head varying fastest. A tile is a run of items that all
belong to one request. The host knows only a bound on the number of tiles, so some get no work.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.attention.plan import PagedPlan
from forerun.kernels.layout import RowLayout

# Index tensors are often slices, whose alignment and strides follow the batch size. A kernel that
# specialised on them would keep recompiling, and Triton always specialises on a tuple's members.
ROW_NAMES = ("offsets", "offsets_stride", "batch")
CELL_NAMES = ("slots", "slots_stride", "starts", "starts_stride", "page_table", "table_stride")
_SEARCH_WIDTH = tl.constexpr(128)


def with_strides(*tensors: Tensor) -> list[Tensor | int]:
    """Each tensor, followed by its first stride."""
    return [value for tensor in tensors for value in (tensor, tensor.stride(0))]


def row_arguments(layout: RowLayout) -> list[Tensor | int]:
    """The values of `ROW_NAMES`."""
    return [*with_strides(layout.offsets), len(layout.row_limits)]


def cell_arguments(plan: PagedPlan) -> list[Tensor | int]:
    """The values of `CELL_NAMES`."""
    return with_strides(plan.layout.slots, plan.layout.starts, plan.page_table)


def count_tiles(layout: RowLayout, items_per_row: int, tile_size: int) -> int:
    """An upper bound on the number of tiles."""
    by_request = sum(-(-limit * items_per_row // tile_size) for limit in layout.row_limits)
    return min(by_request, layout.num_rows * items_per_row // tile_size + len(layout.row_limits))


@triton.jit
def find_tile(
    tile: tl.tensor,
    offsets: tl.tensor,
    offsets_stride: tl.tensor,
    batch: tl.tensor,
    ITEMS_PER_ROW: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the tile's request (`batch` if it has none), and its first item in that request."""
    request, tiles_before, tiles_seen = 0, 0, 0
    for first in range(0, batch, _SEARCH_WIDTH):
        requests = first + tl.arange(0, _SEARCH_WIDTH)
        exists = requests < batch
        begins = tl.load(offsets + requests * offsets_stride, exists, 0)
        ends = tl.load(offsets + (requests + 1) * offsets_stride, exists, 0)
        tiles = ((ends - begins).to(tl.int32) * ITEMS_PER_ROW + (TILE_SIZE - 1)) // TILE_SIZE
        is_before = exists & (tiles_seen + tl.cumsum(tiles, 0) <= tile)
        request += tl.sum(is_before.to(tl.int32))
        tiles_before += tl.sum(tl.where(is_before, tiles, 0))
        tiles_seen += tl.sum(tiles)
    return request, (tile - tiles_before) * TILE_SIZE


@triton.jit
def request_rows(
    request: tl.tensor, offsets: tl.tensor, offsets_stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a request's first row, as int64, and its number of rows."""
    first_row = tl.load(offsets + request * offsets_stride).to(tl.int64)
    return first_row, (tl.load(offsets + (request + 1) * offsets_stride) - first_row).to(tl.int32)


@triton.jit
def request_cells(
    request: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a pointer to a request's pages, and the cell of its first row."""
    pages = page_table + tl.load(slots + request * slots_stride).to(tl.int64) * table_stride
    return pages, tl.load(starts + request * starts_stride).to(tl.int32)


@triton.jit
def pool_cells(
    pages: tl.tensor, cells: tl.tensor, wanted: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Where the wanted cells of one request lie in the pool, as int64."""
    page = tl.load(pages + cells // PAGE_SIZE, wanted, 0).to(tl.int64)
    return page * PAGE_SIZE + cells % PAGE_SIZE
