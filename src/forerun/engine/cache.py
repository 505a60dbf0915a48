"""The paged KV cache, and the attention metadata through which a step uses it."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from forerun.checkpoints.attention import CacheKey
from forerun.host import RowLayout, SpecMetadata
from forerun.kernels.attention import (
    PADDING_PAGE,
    RESERVED_PAGES,
    AttentionKind,
    PagedPlan,
    move_path,
    paged_attention,
    store_kv,
)

PAGE_SIZE = 16


def pages_for(cells: int) -> int:
    return -(-cells // PAGE_SIZE)


class PagedCache:
    """A pool of pages for every layer, target's and drafter's alike, under one page table."""

    def __init__(
        self,
        shapes: Mapping[int, tuple[int, int]],
        num_slots: int,
        cells_per_slot: int,
        num_cells: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._dtype, self._device = dtype, device
        self._num_pages = RESERVED_PAGES + pages_for(num_cells)
        # Low pages go first, so that memory that is never needed is never touched.
        self._free = list(reversed(range(RESERVED_PAGES, self._num_pages)))
        self._owned: list[list[int]] = [[] for _ in range(num_slots)]
        self.page_table = torch.full(
            (num_slots + 1, pages_for(cells_per_slot)), PADDING_PAGE, device=device
        )

        # Layers of one shape share a tensor, so that one launch moves a path in all of them.
        layers_by_shape = defaultdict(list)
        for layer, shape in shapes.items():
            layers_by_shape[shape].append(CacheKey(False, layer))
        self._layers: dict[CacheKey, Tensor] = {}
        self.target_pools = [self._add_pool(keys, shape) for shape, keys in layers_by_shape.items()]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def layer(self, key: CacheKey, shape: tuple[int, int]) -> Tensor:
        """[pool cells, *shape]. A drafter's cache is made on its first pass, which sets its shape."""
        if key not in self._layers:
            self._add_pool([key], shape)
        return self._layers[key]

    def reserve(self, slot: int, cells: int, spare_pages: int = 0) -> bool:
        """Grows a slot to that many cells, unless that leaves fewer than `spare_pages` free."""
        owned = self._owned[slot]
        missing = pages_for(cells) - len(owned)
        if missing + spare_pages > len(self._free):
            return False
        if missing > 0:
            pages = self._free[: -missing - 1 : -1]
            self.page_table[slot, len(owned) : len(owned) + missing] = torch.tensor(pages)
            owned += pages
            del self._free[-missing:]
        return True

    def release(self, slot: int) -> None:
        pages, self._owned[slot] = self._owned[slot], []
        self._free += reversed(pages)

    def _add_pool(self, keys: list[CacheKey], shape: tuple[int, int]) -> Tensor:
        size = (len(keys), self._num_pages * PAGE_SIZE, *shape)
        pool = torch.empty(size, dtype=self._dtype, device=self._device)
        pool[:, : RESERVED_PAGES * PAGE_SIZE] = 0
        self._layers.update(zip(keys, pool, strict=True))
        return pool


class PagedAttention:
    """The engine's `AttentionMetadata` for one step."""

    spec_dec_fields = ("layout",)

    def __init__(self, cache: PagedCache, step: SpecMetadata) -> None:
        self.layout = step.layout
        self._cache = cache
        self._lookahead = step.requests.needs.lookahead_cells
        self._row_ends = tuple(work.start + work.num_rows for work in step.work)
        self._plan = self._plan_for(step.layout, lookahead=0)
        self._target_plan = self._plan

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        return paged_attention(queries, self.store(cache, keys, values), self._plan, kind)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the rows of the current layout, and returns the pool that holds them."""
        if self._plan.layout is not self.layout:
            self._plan = self._plan_for(self.layout, self._lookahead)
        pool = self._cache.layer(cache, (keys.shape[1], keys.shape[2] + values.shape[2]))
        store_kv(keys, values, pool, self._plan)
        return pool

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        if layout.tree is not None:
            for pool in self._cache.target_pools:
                move_path(pool, self._target_plan, path)

    def _plan_for(self, layout: RowLayout, lookahead: int) -> PagedPlan:
        # Whole pages, so that the CPU's kernels meet few distinct shapes.
        limits = tuple(pages_for(end + lookahead) * PAGE_SIZE for end in self._row_ends)
        return PagedPlan(layout, self._cache.page_table, PAGE_SIZE, limits)
