"""What the layers of one pass share: where each row's cache cells lie in the pool."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from forerun.kernels.layout import RowLayout

# Page 0 belongs to no request. Its first cell stays zero, and is read in place of cells that hold
# nothing yet: a mask alone would let a NaN through, as 0 * NaN. Its second takes unwanted writes.
ZERO_CELL = 0
DISCARD_CELL = 1
PADDING_PAGE = 1
RESERVED_PAGES = 2


@dataclass(frozen=True)
class AttentionKind:
    """What one layer's attention does, beyond the shapes of its tensors.

    Attributes:
        sinks: [heads], a score that joins each head's softmax and has no value.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    causal: bool = True
    sinks: Tensor | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, got {self.window}")
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap must be above 0, got {self.softcap}")


@dataclass(frozen=True, eq=False)
class PagedPlan:
    """A row layout, placed in a pool of pages.

    A plan serves one pass, as it keeps what it derives. A CUDA graph must capture its making too.

    Attributes:
        page_table: [slots, max pages], the pool pages that hold each slot's cells, in order.
        cell_limits: An upper bound on the cells that each request uses, its new rows included.
        shared: What a back end derives once for all the layers of the pass.
    """

    layout: RowLayout
    page_table: Tensor
    page_size: int
    cell_limits: tuple[int, ...]
    shared: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        table, batch = self.page_table, len(self.layout.row_limits)
        if table.ndim != 2 or not table[:1].is_contiguous():
            raise ValueError("page_table must be a matrix with contiguous rows")
        if len(self.cell_limits) != batch:
            raise ValueError(f"got {len(self.cell_limits)} cell limits for {batch} requests")

    def pool_cells(self, slots: Tensor, cells: Tensor) -> Tensor:
        """Where the given cells of the given slots lie in the pool. The arguments broadcast."""
        pages = self.page_table[slots, cells // self.page_size].long()
        return pages * self.page_size + cells % self.page_size

    @cached_property
    def row_cells(self) -> Tensor:
        """[T], the pool cell that stores each row."""
        layout = self.layout
        cells = self.pool_cells(layout.slots[layout.requests], layout.cells)
        return torch.where(layout.is_real, cells, DISCARD_CELL)
