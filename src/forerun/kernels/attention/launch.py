"""Launchers of the attention kernels."""

from types import ModuleType

from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.attention import torch_backend
from forerun.kernels.attention.plan import AttentionKind, PagedPlan


def store_kv(keys: Tensor, values: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    """Stores the rows of a pass in their cells.

    Args:
        keys: [T, KV heads, Dk].
        values: [T, KV heads, Dv].
        cache: [pool cells, KV heads, Dk + Dv], one layer's pool. Contiguous.
    """
    _check_rows("keys", keys, cache, plan)
    _check_rows("values", values, cache, plan)
    cell_shape = (keys.shape[1], keys.shape[2] + values.shape[2])
    if values.shape[1] != keys.shape[1] or cache.shape[1:] != cell_shape:
        raise ValueError(
            f"keys {list(keys.shape)} and values {list(values.shape)} "
            f"don't fill the cells of a cache {list(cache.shape)}"
        )
    _back_end(cache).store_kv(keys, values, cache, plan)


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    """Attends each row to the stored cells that it may see.

    Args:
        queries: [T, heads, Dk].
        cache: [pool cells, KV heads, Dk + Dv], with this pass's rows already stored.

    Returns:
        [T, heads, Dv]. Padding rows hold finite values of no meaning.
    """
    _check_rows("queries", queries, cache, plan)
    if queries.shape[1] % cache.shape[1] or queries.shape[2] >= cache.shape[2]:
        raise ValueError(f"queries {list(queries.shape)} don't fit a cache {list(cache.shape)}")
    if kind.sinks is not None and kind.sinks.shape != queries.shape[1:2]:
        raise ValueError(f"got sinks {list(kind.sinks.shape)} for {queries.shape[1]} heads")
    return _back_end(cache).paged_attention(queries, cache, plan, kind)


def move_path(caches: Tensor, plan: PagedPlan, path: Tensor) -> None:
    """Moves the cells of each request's accepted rows up to follow its first row, in order.

    Args:
        caches: [layers, pool cells, KV heads, Dk + Dv].
        path: [B, P], ascending row indices within each request, from 0, padded with -1.
    """
    if caches.ndim != 4:
        raise ValueError(f"caches must have 4 dimensions, got {list(caches.shape)}")
    batch = len(plan.layout.row_limits)
    if path.ndim != 2 or len(path) != batch:
        raise ValueError(f"path must have shape [{batch}, any], got {list(path.shape)}")
    _back_end(caches[0]).move_path(caches, plan, path)


def _check_rows(name: str, rows: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    num_rows = plan.layout.num_rows
    if rows.ndim != 3 or rows.shape[0] != num_rows:
        raise ValueError(f"{name} must have shape [{num_rows}, any, any], got {list(rows.shape)}")
    if cache.ndim != 3:
        raise ValueError(f"cache must have 3 dimensions, got {list(cache.shape)}")
    if rows.dtype != cache.dtype:
        raise TypeError(f"{name} is {rows.dtype}, but the cache is {cache.dtype}")


def _back_end(cache: Tensor) -> ModuleType:
    if not cache.is_contiguous():
        raise ValueError(f"a layer's cache must be contiguous, got strides {cache.stride()}")
    return backend.choose(torch_backend, cache)
