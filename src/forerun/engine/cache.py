"""The paged KV cache."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from forerun.checkpoints.attention import CacheKey
from forerun.kernels.attention import PADDING_PAGE, RESERVED_PAGES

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
