"""How programs find their share of a ragged batch.

An item is one head of one row, with the head varying fastest. A tile is a run of items that all
belong to one request. The host knows only a bound on the number of tiles, so some get no work.
"""

import triton
import triton.language as tl

from forerun.kernels.attention.triton_backend.addresses import SEARCH_WIDTH
from forerun.kernels.layout import RowLayout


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
    for first in range(0, batch, SEARCH_WIDTH):
        requests = first + tl.arange(0, SEARCH_WIDTH)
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
