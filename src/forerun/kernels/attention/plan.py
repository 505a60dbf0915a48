"""What the layers of one pass share: where each row's cache cells lie in the pool."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.caching import cached_property
from forerun.kernels.layout import RowLayout


@dataclass(frozen=True)
class AttentionKind:
    """What one layer's attention does, beyond the shapes of its tensors.

    Attributes:
        sinks: [heads], a score that joins each head's softmax and has no value.
        anchored: Count every row's window back from its request's first row. Not for trees.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    causal: bool = True
    sinks: Tensor | None = field(default=None, compare=False)
    anchored: bool = False

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, got {self.window}")
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap must be above 0, got {self.softcap}")

    @property
    def is_plain(self) -> bool:
        """Whether the weights are simply the softmax of the scaled scores."""
        return self.softcap is None and self.sinks is None


@dataclass(frozen=True, eq=False)
class PagedPlan:
    """A row layout, placed in a pool of pages.

    A plan serves one pass, as it keeps what it derives. A CUDA graph must capture its making too.

    Attributes:
        page_table: [slots, max pages] int32 or int64, the pool pages that hold each slot's cells,
            in order. Entries past a request's cells may hold anything.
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
        """[T], the pool cell that stores each row. Padding rows repeat the last real one."""
        return self.pool_cells(self.layout.slots[self.layout.requests], self.layout.cells)

    # What FlashAttention, FlashInfer and vLLM take, under their names. `RowLayout` has the rest.

    @cached_property
    def slot_mapping(self) -> Tensor:
        """[T] int64, `row_cells` with -1 for padding rows."""
        return self.row_cells.where(self.layout.is_real, -1)

    @cached_property
    def max_seqlen_k(self) -> int:
        return max(self.cell_limits)

    @cached_property
    def block_table(self) -> Tensor:
        """[B, pages of `max_seqlen_k`] int32, each request's pages."""
        return self.page_table[self.layout.slots, : self._pages(self.max_seqlen_k)].int()

    @cached_property
    def paged_kv_indptr(self) -> Tensor:
        """[B + 1] int32, the running total of the pages that hold each request's cells."""
        return F.pad(self._pages(self.layout.seqused_k).cumsum(0, dtype=torch.int32), (1, 0))

    @cached_property
    def paged_kv_indices(self) -> Tensor:
        """Those pages, int32. The last repeats until there are as many as `cell_limits` allow."""
        indptr, size = self.paged_kv_indptr, sum(map(self._pages, self.cell_limits))
        places = torch.arange(size, device=indptr.device).clamp(max=indptr[-1] - 1)
        requests = torch.searchsorted(indptr[1:], places, right=True)
        return self.block_table[requests, places - indptr[requests]]

    @cached_property
    def paged_kv_last_page_len(self) -> Tensor:
        """[B] int32, the cells in each request's last page, from 1 to `page_size`."""
        return (self.layout.seqused_k - 1) % self.page_size + 1

    def _pages(self, cells: Any) -> Any:
        return (cells + self.page_size - 1) // self.page_size
