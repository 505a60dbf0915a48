"""How the packed rows of one model pass map onto requests and their cache cells."""

from dataclasses import dataclass
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.arguments import check_tensor
from forerun.kernels.caching import cached_property


@dataclass(frozen=True, eq=False)
class TreeMask:
    """Hides the cells of other branches from each row.

    Attributes:
        starts: [B], the first cell that holds a tree node. Cell i below it holds position i.
        ancestors: [T, W] bool, whether a row descends from (or is) the node in cell `start + w`.
            No cell outside those W is hidden.
    """

    starts: Tensor
    ancestors: Tensor


@dataclass(frozen=True, eq=False)
class RowLayout:
    """One pass over T packed rows of B requests. A request's cache is a sequence of cells.

    Row j of request b is stored in cell `starts[b] + j`, and attends to the cells up to its own
    that `tree` doesn't hide. Rows from `offsets[B]` on are padding: they belong to no request, and
    must not be stored. Shapes depend only on the plain numbers, so a pass can be captured.

    Attributes:
        slots: [B], the slot that each request's cache belongs to.
        offsets: [B + 1], request b has rows `offsets[b]` to `offsets[b + 1]`; at least one.
        starts: [B], the cell of each request's first row.
        row_limits: An upper bound on each request's number of rows, known without a read-back.
        num_rows: T.
    """

    slots: Tensor
    offsets: Tensor
    starts: Tensor
    row_limits: tuple[int, ...]
    num_rows: int
    tree: TreeMask | None = None

    def __post_init__(self) -> None:
        batch = len(self.row_limits)
        check_tensor("slots", self.slots, (batch,))
        check_tensor("offsets", self.offsets, (batch + 1,))
        check_tensor("starts", self.starts, (batch,))
        if self.tree is not None:
            check_tensor("tree.starts", self.tree.starts, (batch,))
            check_tensor("tree.ancestors", self.tree.ancestors, (self.num_rows, None), torch.bool)

    @classmethod
    def uniform(
        cls, slots: Tensor, starts: Tensor, rows_each: int, tree: TreeMask | None = None
    ) -> "RowLayout":
        """The layout in which every request has `rows_each` rows."""
        batch = len(slots)
        offsets = torch.arange(0, (batch + 1) * rows_each, rows_each, device=slots.device)
        layout = cls(slots, offsets, starts, (rows_each,) * batch, batch * rows_each, tree)
        if rows_each == 1:
            return layout.knowing(cells=starts)
        cells = starts[:, None] + torch.arange(rows_each, device=slots.device)
        return layout.knowing(cells=cells.flatten())

    def knowing(self, **derived: Tensor) -> "RowLayout":
        """Takes some of the properties below from a caller that has them already."""
        vars(self).update(derived)
        return self

    @cached_property
    def row_counts(self) -> Tensor:
        """[B], each request's number of rows."""
        return self.offsets.diff()

    @cached_property
    def last_rows(self) -> Tensor:
        """[B], each request's last row."""
        return self.offsets[1:] - 1

    @cached_property
    def is_real(self) -> Tensor:
        """[T] bool, false for padding rows."""
        return self._rows < self.offsets[-1]

    @cached_property
    def requests(self) -> Tensor:
        """[T], each row's index in the batch. Padding rows count as the last request's last."""
        return torch.searchsorted(self.offsets[1:-1].contiguous(), self._rows, right=True)

    @cached_property
    def row_indices(self) -> Tensor:
        """[T], each row's index within its request."""
        return torch.minimum(self._rows, self.offsets[-1] - 1) - self.offsets[self.requests]

    @cached_property
    def cells(self) -> Tensor:
        """[T], each row's cell in its request's cache."""
        return self.starts[self.requests] + self.row_indices

    # What FlashAttention and FlashInfer take, under their names. `PagedPlan` has the rest.

    @cached_property
    def cu_seqlens_q(self) -> Tensor:
        """[B + 1] int32, `offsets`."""
        return self.offsets.int().contiguous()

    @cached_property
    def seqused_k(self) -> Tensor:
        """[B] int32, each request's cells, with this pass's rows."""
        return (self.starts + self.row_counts).int()

    @cached_property
    def cu_seqlens_k(self) -> Tensor:
        """[B + 1] int32, the running total of `seqused_k`."""
        return F.pad(self.seqused_k.cumsum(0, dtype=torch.int32), (1, 0))

    @cached_property
    def max_seqlen_q(self) -> int:
        return max(self.row_limits)

    qo_indptr = property(attrgetter("cu_seqlens_q"))
    cache_seqlens = property(attrgetter("seqused_k"))

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self.num_rows, device=self.slots.device)

    def visible(
        self, rows: Tensor, num_cells: int, window: int | None = None, causal: bool = True
    ) -> Tensor:
        """The attention mask of some rows over the first cells of their own requests.

        Args:
            rows: Row indices, of any shape.
            window: Hides positions that lie this far, or further, behind a row's own.
            causal: False lets a row see the later rows of its request too.

        Returns:
            [*rows.shape, num_cells] bool.
        """
        requests = self.requests[rows]
        cells = torch.arange(num_cells, device=rows.device)
        own_cells = self.cells[rows][..., None]
        last_cells = own_cells if causal else self.cells[self.last_rows[requests]][..., None]
        visible = cells <= last_cells
        if self.tree is None:
            return visible if window is None else visible & (own_cells - cells < window)

        nodes = cells - self.tree.starts[requests][..., None]
        ancestors = self.tree.ancestors[rows]
        columns = nodes.clamp(0, ancestors.shape[-1] - 1)
        visible &= (nodes != columns) | ancestors.gather(-1, columns)
        if window is None:
            return visible
        # What a row sees is one unbroken sequence, so counting along it gives the positions.
        positions = visible.cumsum(-1)
        own_positions = (visible & (cells <= own_cells)).sum(-1, keepdim=True)
        return visible & (own_positions - positions < window)


def offsets_of(counts: Tensor) -> Tensor:
    """[B + 1], where each of B packed runs begins, and where the last ends."""
    return F.pad(counts.cumsum(0), (1, 0))
