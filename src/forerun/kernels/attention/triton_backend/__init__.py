"""The Triton back end of the attention kernels. docs/kernels.md describes their design."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from forerun.kernels import devices
from forerun.kernels.arguments import strided
from forerun.kernels.attention.plan import AttentionKind, PagedPlan
from forerun.kernels.attention.pools import Pools
from forerun.kernels.attention.triton_backend import config as tuning
from forerun.kernels.attention.triton_backend.addresses import (
    cell_arguments,
    paged_strides,
    row_arguments,
)
from forerun.kernels.attention.triton_backend.attend import (
    combine_splits_kernel,
    paged_attention_kernel,
)
from forerun.kernels.attention.triton_backend.cells import move_path_kernel, store_kv_kernel
from forerun.kernels.attention.triton_backend.schedule import Schedule, schedule
from forerun.kernels.attention.triton_backend.tree_mask import WORD, pack_tree_kernel

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_STORED_ELEMENTS = _MOVED_ELEMENTS = 1024
_COMBINED_ITEMS = 8  # of a tile, for each program that combines it


def store_kv(keys: Tensor, values: Tensor, pools: Pools, plan: PagedPlan) -> None:
    num_rows, kv_heads, key_size = keys.shape
    width = triton.next_power_of_2(max(key_size, pools.value_size))
    heads = min(triton.next_power_of_2(kv_heads), triton.cdiv(_STORED_ELEMENTS, width))
    halves = pools.split(pools.tensors)[: 1 if pools.is_latent else 2]
    store_kv_kernel[num_rows, triton.cdiv(kv_heads, heads)](
        **row_arguments(plan.layout),
        **cell_arguments(plan),
        sources=(keys, values),
        source_strides=(keys.stride(), values.stride()),
        pools=halves,
        pool_strides=tuple(paged_strides(half, plan.page_size) for half in halves),
        PAGE_SIZE=plan.page_size,
        KV_HEADS=kv_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=pools.value_size,
        HEADS=heads,
        WIDTH=width,
        # Each thread's share is then at least one wide store.
        num_warps=max(1, heads * width // 256),
    )


def paged_attention(queries: Tensor, pools: Pools, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    keys, values = pools.split(pools.tensors)
    kv_heads, value_size = values.shape[-2:]
    signature = (heads, key_size, kv_heads, value_size, pools.is_latent, queries.dtype, kind.window)
    if signature not in plan.shared:
        plan.shared[signature] = list(_schedules(queries, pools, plan, kind.window))
    packed_tree = _pack_tree(plan, kind.window)
    out = queries.new_empty(num_rows, heads, value_size)
    for config, jobs, split_jobs in plan.shared[signature]:
        shape = (split_jobs * kv_heads, config.tile)
        common = {
            "jobs": jobs,
            "out": out,
            "partials": queries.new_empty((*shape, value_size), dtype=torch.float32),
            "log_totals": queries.new_empty(shape, dtype=torch.float32),
            "KV_HEADS": kv_heads,
            "GROUP": heads // kv_heads,
            "VALUE_SIZE": value_size,
            "VALUE_WIDTH": config.value_width,
        }
        paged_attention_kernel[len(jobs) * kv_heads,](
            **common,
            **strided(queries=queries),
            page_table=plan.page_table,
            table_stride=plan.page_table.stride(0),
            packed_tree=packed_tree,
            num_words=packed_tree.shape[1] - 1,
            keys=keys,
            key_strides=paged_strides(keys, plan.page_size),
            values=None if config.shares_keys else values,
            value_strides=paged_strides(values, plan.page_size),
            real_rows=plan.layout.offsets[-1:],
            total_rows=num_rows,
            sinks=None if kind.sinks is None else kind.sinks.contiguous(),
            scale=float(kind.scale),
            softcap=None if kind.softcap is None else float(kind.softcap),
            window=kind.window,
            causal=int(kind.causal),
            anchored=int(kind.anchored),
            PAGE_SIZE=plan.page_size,
            KEY_SIZE=key_size,
            KEY_MAIN=config.key_main,
            KEY_TAIL=config.key_tail,
            TILE=config.tile,
            BLOCK=config.block,
            num_warps=config.warps,
            num_stages=config.stages,
            enable_fp_fusion=True,
        )
        if split_jobs:
            combine_splits_kernel[split_jobs * kv_heads, config.tile // _COMBINED_ITEMS](
                **common,
                tile_size=config.tile,
                MAX_SPLITS=tuning.MAX_SPLITS,
                num_warps=max(4, config.value_width // 32),
            )
    return out


def move_path(stacks: list[Tensor], plan: PagedPlan, path: Tensor) -> None:
    alike = defaultdict(list)
    for stack in stacks:
        alike[stack.shape, stack.stride(), stack.dtype].append(stack)
    for (shape, strides, _), group in alike.items():
        layers, *_, kv_heads, head_size = shape
        width = min(_MOVED_ELEMENTS, triton.next_power_of_2(kv_heads * head_size))
        move_path_kernel[len(path), layers * len(group), triton.cdiv(kv_heads * head_size, width)](
            **cell_arguments(plan),
            path=path,
            path_stride=path.stride(0),
            index_stride=path.stride(1),
            path_size=path.shape[1],
            stacks=tuple(group),
            layer_stride=strides[0],
            pool_strides=paged_strides(group[0][0], plan.page_size),
            PAGE_SIZE=plan.page_size,
            KV_HEADS=kv_heads,
            HEAD_SIZE=head_size,
            WIDTH=width,
        )


def _schedules(
    queries: Tensor, pools: Pools, plan: PagedPlan, window: int | None
) -> Iterator[Schedule]:
    """A launch for the requests with few rows, and one with taller tiles for prompt chunks."""
    _, heads, key_size = queries.shape
    kv_heads, value_size = pools.tensors[0].shape[-2], pools.value_size
    if queries.dtype not in _DTYPES:
        raise TypeError(f"Triton attention takes one of {_DTYPES}, got {queries.dtype}")
    if key_size > tuning.MAX_KEY_SIZE or value_size > tuning.MAX_VALUE_SIZE:
        raise ValueError(
            f"Triton attention takes keys up to {tuning.MAX_KEY_SIZE} wide and values up to "
            f"{tuning.MAX_VALUE_SIZE}, got {key_size} and {value_size}"
        )
    group, limits, layout = heads // kv_heads, devices.limits(queries.device), plan.layout
    few = max((n for n in layout.row_limits if n * group <= tuning.PROMPT_QUERIES), default=0)
    for rows in filter(None, [range(1, few + 1), range(few + 1, layout.max_seqlen_q + 1)]):
        config = tuning.configure(
            key_size,
            value_size,
            pools.is_latent,
            queries.itemsize,
            rows[-1] * group,
            limits.shared_bytes,
        )
        programs = limits.multiprocessors * tuning.RESIDENT_WARPS // config.warps
        resident = max(programs // kv_heads, 1)
        yield schedule(plan, config, rows, group=group, resident=resident, window=window)


def _pack_tree(plan: PagedPlan, window: int | None) -> Tensor:
    """[T, 1 + words], the tree's mask, packed once for all the layers that have this window."""
    layout, tree = plan.layout, plan.layout.tree
    if tree is None:
        return layout.slots.new_empty(0, 1, dtype=torch.int64)
    key, num_nodes = ("packed tree", window), tree.ancestors.shape[1]
    # The tree may begin anywhere in its first word.
    num_words = -(-(num_nodes + WORD.value - 1) // WORD.value)
    if key not in plan.shared:
        packed = tree.starts.new_empty(layout.num_rows, 1 + num_words, dtype=torch.int64)
        pack_tree_kernel[layout.num_rows,](
            **row_arguments(layout),
            **strided(starts=layout.starts, tree_starts=tree.starts),
            ancestors=tree.ancestors.view(torch.uint8),
            row_stride=tree.ancestors.stride(0),
            node_stride=tree.ancestors.stride(1),
            num_nodes=num_nodes,
            packed=packed,
            num_words=num_words,
            window=window,
            num_warps=1,
        )
        plan.shared[key] = packed
    return plan.shared[key]
