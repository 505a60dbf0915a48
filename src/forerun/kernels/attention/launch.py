"""Launchers of the attention kernels."""

from collections.abc import Sequence

from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.attention import torch_backend
from forerun.kernels.attention.plan import AttentionKind, PagedPlan
from forerun.kernels.attention.pools import LayerCache, Pools, distinct_pools


def store_kv(keys: Tensor, values: Tensor, cache: LayerCache, plan: PagedPlan) -> None:
    """Stores the real rows of a pass in their cells, and writes no other cell.

    Args:
        keys: [T, KV heads, Dk].
        values: [T, KV heads, Dv]. A latent cache takes them from the keys.
    """
    key_size = keys.shape[-1]
    pools = Pools.of(cache, key_size, plan.page_size)
    pool = pools.tensors[0]
    num_rows, kv_heads, dtype = plan.layout.num_rows, pool.shape[-2], pool.dtype
    check_tensor("keys", keys, (num_rows, kv_heads, key_size), dtype)
    check_tensor("values", values, (num_rows, kv_heads, pools.value_size), dtype)
    backend.choose(torch_backend, pool).store_kv(keys, values, pools, plan)


def paged_attention(
    queries: Tensor, cache: LayerCache, plan: PagedPlan, kind: AttentionKind
) -> Tensor:
    """Attends each row to the cells that it may see. This pass's rows must be stored already.

    Args:
        queries: [T, heads, Dk].

    Returns:
        [T, heads, Dv]. Padding rows hold finite values of no meaning.
    """
    *_, heads, key_size = queries.shape
    pools = Pools.of(cache, key_size, plan.page_size)
    pool = pools.tensors[0]
    check_tensor("queries", queries, (plan.layout.num_rows, heads, key_size), pool.dtype)
    check_tensor("sinks", kind.sinks, (heads,))
    if heads % pool.shape[-2]:
        raise ValueError(f"{pool.shape[-2]} KV heads can't serve {heads} heads")
    if kind.anchored and plan.layout.tree is not None:
        raise ValueError("an anchored window can't follow a tree")
    return backend.choose(torch_backend, pool).paged_attention(queries, pools, plan, kind)


def move_path(caches: Tensor | Sequence[LayerCache], plan: PagedPlan, path: Tensor) -> None:
    """Moves the cells of each request's accepted rows up to follow its first row, in order.

    Args:
        caches: Each layer's cache, or pools that are stacked along a first dimension.
        path: [B, P], ascending row indices within each request, from 0, padded with -1.
    """
    check_tensor("path", path, (len(plan.layout.row_limits), None))
    if isinstance(caches, Tensor):
        distinct_pools(caches[0], plan.page_size)
        stacks = [caches]
    else:
        pools = [pool for cache in caches for pool in distinct_pools(cache, plan.page_size)]
        # Layers may share a pool, and a second move would undo the first.
        stacks = list({pool.data_ptr(): pool[None] for pool in pools}.values())
    backend.choose(torch_backend, path).move_path(stacks, plan, path)
