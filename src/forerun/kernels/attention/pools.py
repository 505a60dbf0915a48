"""The forms in which a host may keep one layer's keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from forerun.kernels.arguments import check_tensor

LayerCache = Tensor | tuple[Tensor, Tensor]
"""A pool of keys and one of values, or one pool in which each key is followed by its value.

A pool is [pool cells, KV heads, D] or [pages, page size, KV heads, D], with any strides. Values
that begin at the keys' address are latent: they are the keys' first channels.
"""


class Pools(NamedTuple):
    """A `LayerCache`, as the one or two pools that hold it, and the channels of each half."""

    tensors: Sequence[Tensor]
    key_channels: slice
    value_channels: slice

    @classmethod
    def of(cls, cache: LayerCache, key_size: int, page_size: int) -> "Pools":
        tensors = distinct_pools(cache, page_size)
        if isinstance(cache, Tensor):
            if key_size >= (width := cache.shape[-1]):
                raise ValueError(f"keys of {key_size} leave no values in a cache of {width}")
            return cls(tensors, slice(0, key_size), slice(key_size, width))
        keys, values = cache
        check_tensor("the cache's keys", keys, (*values.shape[:-1], key_size), values.dtype)
        return cls(tensors, slice(0, key_size), slice(0, values.shape[-1]))

    @property
    def value_size(self) -> int:
        return self.value_channels.stop - self.value_channels.start

    @property
    def is_latent(self) -> bool:
        return len(self.tensors) == 1 and not self.value_channels.start

    def split(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values in tensors that have these pools' channels."""
        return tensors[0][..., self.key_channels], tensors[-1][..., self.value_channels]


def distinct_pools(cache: LayerCache, page_size: int) -> list[Tensor]:
    """A cache's pools, less latent values."""
    pools = [cache] if isinstance(cache, Tensor) else list(cache)
    for pool in pools:
        if pool.ndim != 3:
            check_tensor("a paged pool", pool, (None, page_size, None, None))
    is_latent = len(pools) == 2 and pools[0].data_ptr() == pools[1].data_ptr()
    return pools[:1] if is_latent else pools
