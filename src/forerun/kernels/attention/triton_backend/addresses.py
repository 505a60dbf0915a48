"""How a program finds a row's request in a ragged batch, and that request's cells in a pool."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided, unspecialized
from forerun.kernels.attention.plan import PagedPlan
from forerun.kernels.layout import RowLayout

ROW_NAMES = (*unspecialized("offsets"), "batch")
CELL_NAMES = (*unspecialized("slots", "starts"), "page_table", "table_stride")
SEARCH_WIDTH = tl.constexpr(128)


def row_arguments(layout: RowLayout) -> dict[str, Any]:
    """The values of `ROW_NAMES`."""
    return {**strided(offsets=layout.offsets), "batch": len(layout.row_limits)}


def cell_arguments(plan: PagedPlan) -> dict[str, Any]:
    """The values of `CELL_NAMES`."""
    table = {"page_table": plan.page_table, "table_stride": plan.page_table.stride(0)}
    return strided(slots=plan.layout.slots, starts=plan.layout.starts) | table


def paged_strides(pool: Tensor, page_size: int) -> tuple[int, ...]:
    """The strides of a page, a cell, a head and a channel, in a flat pool too."""
    return pool.stride() if pool.ndim == 4 else (page_size * pool.stride(0), *pool.stride())


@triton.jit
def find_row(
    row: tl.tensor, offsets: tl.tensor, offsets_stride: tl.tensor, batch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a row's request (`batch` for padding), and its index in that request."""
    request = 0
    for first in range(0, batch, SEARCH_WIDTH):
        requests = first + tl.arange(0, SEARCH_WIDTH)
        ends = tl.load(offsets + (requests + 1) * offsets_stride, requests < batch)
        request += tl.sum(((requests < batch) & (ends <= row)).to(tl.int32))
    return request, (row - tl.load(offsets + request * offsets_stride)).to(tl.int32)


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
def pool_offsets(
    strides: tl.tuple, pages: tl.tensor, cells: tl.tensor, heads: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """Where channels of heads of cells of pages lie in a pool, as int64. They broadcast."""
    cells = pages.to(tl.int64) * strides[0] + cells.to(tl.int64) * strides[1]
    return cells + (heads.to(tl.int64) * strides[2] + dims.to(tl.int64) * strides[3])
