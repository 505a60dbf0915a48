"""What the recurrent layers of one pass share: which rows each row continues."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.kernels.caching import cached_property
from forerun.kernels.layout import RowLayout

# A chain of this many rows is scanned in chunks, and its last state is kept for the commit.
LONG_CHAIN = 64


class Updates(NamedTuple):
    """What each row does to a head's state S [Dv, Dk]: S <- exp(log decay) S + write key^T.

    Attributes:
        keys: [T, key heads, Dk].
        writes: [T, heads, Dv] float32.
        log_decays: [T, heads].
    """

    keys: Tensor
    writes: Tensor
    log_decays: Tensor


class KeptRows(NamedTuple):
    """The rows that stay in their sequences.

    Attributes:
        rows: [T]. Request b's are `counts[b]` entries from `offsets[b]` on, in order.
        counts: [B], each at least 1.
        last_rows: [B], the last of each request's.
    """

    rows: Tensor
    counts: Tensor
    last_rows: Tensor


@dataclass(frozen=True, eq=False)
class RecurrentPlan:
    """A layout's rows, as branches that grow from each request's committed state.

    Attributes:
        shared: What a back end derives once for all the layers of the pass.
    """

    layout: RowLayout
    shared: dict[Any, Any] = field(default_factory=dict)
    _taps: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def in_tree(self) -> Tensor:
        """[T] bool, false for the rows of a chain. The layout must have a tree."""
        layout = self.layout
        assert layout.tree is not None
        return (layout.tree.starts == layout.starts)[layout.requests]

    @cached_property
    def max_long_chains(self) -> int:
        """An upper bound on how many requests have a long chain, known without a read-back."""
        layout = self.layout
        candidates = sum(limit >= LONG_CHAIN for limit in layout.row_limits)
        return min(candidates, layout.num_rows // LONG_CHAIN)

    @cached_property
    def is_long_chain(self) -> Tensor:
        """[B] bool."""
        layout = self.layout
        is_long = layout.row_counts >= LONG_CHAIN
        return is_long if layout.tree is None else is_long & (layout.tree.starts != layout.starts)

    @cached_property
    def depths(self) -> Tensor:
        """[T], how many rows of the pass precede each row on its branch."""
        layout = self.layout
        if layout.tree is None:
            return layout.row_indices
        ancestors = (layout.tree.ancestors.sum(1) - 1).clamp(min=0)
        return torch.where(
            self.in_tree, torch.minimum(ancestors, layout.row_indices), layout.row_indices
        )

    @cached_property
    def branches(self) -> Tensor:
        """[T, tree width], the indices of the rows from the root to a tree's row; then filler."""
        assert self.layout.tree is not None
        return self.layout.tree.ancestors.byte().argsort(dim=1, descending=True, stable=True)

    @cached_property
    def forks(self) -> Tensor:
        """[T] bool, whether a row continues another than the row just before it."""
        rows = torch.arange(self.layout.num_rows, device=self.depths.device)
        return (self.taps(2)[:, 0] != rows - 1) & (self.layout.row_indices > 0)

    def taps(self, width: int) -> Tensor:
        """[T, width], the last rows of each row's branch, which end with itself.

        Where the branch has too few, -1 stands for the last committed position, -2 for the one
        before it, and so on.
        """
        if width not in self._taps:
            layout = self.layout
            depths = self.depths[:, None] + torch.arange(1 - width, 1, device=self.depths.device)
            indices = depths
            if layout.tree is not None:
                nodes = self.branches.gather(1, depths.clamp(0, self.branches.shape[1] - 1))
                nodes = torch.minimum(nodes, layout.row_indices[:, None])
                indices = torch.where(self.in_tree[:, None], nodes, depths)
            rows = layout.offsets[layout.requests, None] + indices
            self._taps[width] = torch.where(depths < 0, depths, rows)
        return self._taps[width]

    def kept_rows(self, path: Tensor, keeps_all: Tensor) -> KeptRows:
        """The rows on each `path` [B, P], or all those of a request that `keeps_all` [B]."""
        layout = self.layout
        requests, indices = layout.requests, layout.row_indices
        counts = torch.where(keeps_all, layout.row_counts, (path >= 0).sum(1).clamp(min=1))
        on_path = path[requests, indices.clamp(max=path.shape[1] - 1)].clamp(min=0)
        rows = layout.offsets[requests] + torch.where(keeps_all[requests], indices, on_path)
        return KeptRows(rows, counts, rows[layout.offsets[:-1] + counts - 1])
