"""Launchers of the attention kernels."""

from torch import Tensor

from forerun.kernels.attention import torch_backend
from forerun.kernels.attention.plan import AttentionKind, PagedPlan


def store_kv(keys: Tensor, values: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    """Stores the rows of a pass in their cells.

    Args:
        keys: [T, KV heads, Dk].
        values: [T, KV heads, Dv].
        cache: [pool cells, KV heads, Dk + Dv], one layer's pool.
    """
    torch_backend.store_kv(keys, values, cache, plan)


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    """Attends each row to the stored cells that it may see.

    Args:
        queries: [T, heads, Dk].
        cache: [pool cells, KV heads, Dk + Dv], with this pass's rows already stored.

    Returns:
        [T, heads, Dv]. Padding rows hold finite values of no meaning.
    """
    return torch_backend.paged_attention(queries, cache, plan, kind)


def move_path(caches: Tensor, plan: PagedPlan, path: Tensor) -> None:
    """Moves the cells of each request's accepted rows up to follow its first row, in order.

    Args:
        caches: [layers, pool cells, KV heads, Dk + Dv].
        path: [B, P], ascending row indices within each request, from 0, padded with -1.
    """
    torch_backend.move_path(caches, plan, path)
