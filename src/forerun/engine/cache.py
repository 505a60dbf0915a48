"""The paged KV cache."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from forerun.engine.pages import PAGE_SIZE, RESERVED_PAGES, PagePool, pages_for
from forerun.kernels.upload import upload
from forerun.models.attention import CacheKey


class PagedCache:
    """A pool of pages for every layer, target's and drafter's alike, under one page table.

    Until `resize`, it has only the reserved page, which is enough for dummy runs.

    Attributes:
        max_idle_pages: `PagePool`'s `max_idle`, from the next `resize` on.
    """

    def __init__(
        self,
        shapes: Mapping[int, tuple[int, int]],
        num_slots: int,
        cells_per_slot: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._dtype, self._device = dtype, device
        self.page_table = torch.zeros(
            num_slots + 1, pages_for(cells_per_slot), dtype=torch.int32, device=device
        )
        self._listed = [0] * num_slots

        # Layers of one shape share a tensor, so that one launch moves a path in all of them.
        self._target_layers: dict[tuple[int, int], list[CacheKey]] = defaultdict(list)
        for layer, shape in shapes.items():
            self._target_layers[shape].append(CacheKey(False, layer))
        self._layers: dict[CacheKey, Tensor] = {}
        self.max_idle_pages: int | None = None
        self.resize(0)

    def resize(self, num_cells: int) -> None:
        """Makes every pool anew. No slot may hold pages, and no graph may have been captured."""
        self._num_pages = RESERVED_PAGES + pages_for(num_cells)
        self.pages = PagePool(self._num_pages, len(self._listed), self.max_idle_pages)
        self.target_pools = [
            self._add_pool(keys, shape) for shape, keys in self._target_layers.items()
        ]
        for key, pool in list(self._layers.items()):
            if key.is_draft:
                self._add_pool([key], (pool.shape[1], pool.shape[2]))

    def cell_bytes(self, draft_caches: int) -> int:
        """One token's size in all layers. A drafter's cache not yet made counts as the widest."""
        sizes = [pool[0].nbytes for pool in self._layers.values()]
        unmade = draft_caches - sum(key.is_draft for key in self._layers)
        return sum(sizes) + max(unmade, 0) * max(sizes, default=0)

    def __getitem__(self, key: CacheKey) -> Tensor:
        return self._layers[key]

    def layer(self, key: CacheKey, shape: tuple[int, int]) -> Tensor:
        """[pool cells, *shape]. A drafter's cache is made on its first pass."""
        if key not in self._layers:
            self._add_pool([key], shape)
        return self._layers[key]

    def reserve(self, slot: int, cells: int, spare_pages: int = 0) -> bool:
        """`PagePool.grow`, with the slot's pages then entered in the page table."""
        if not self.pages.grow(slot, cells, spare_pages):
            return False
        owned, listed = self.pages.owned[slot], self._listed[slot]
        if len(owned) > listed:
            new_pages = upload(owned[listed:], self._device, torch.int32)
            self.page_table[slot, listed : len(owned)] = new_pages
            self._listed[slot] = len(owned)
        return True

    def release(self, slot: int) -> None:
        self._listed[slot] = 0
        self.pages.release(slot)

    def reset(self) -> None:
        self._listed = [0] * len(self._listed)
        self.pages.reset()

    @torch.inference_mode(False)  # it outlives the step that first needs it
    def _add_pool(self, keys: list[CacheKey], shape: tuple[int, int]) -> Tensor:
        size = (len(keys), self._num_pages * PAGE_SIZE, *shape)
        pool = torch.empty(size, dtype=self._dtype, device=self._device)
        pool[:, : RESERVED_PAGES * PAGE_SIZE] = 0
        self._layers.update(zip(keys, pool, strict=True))
        return pool
