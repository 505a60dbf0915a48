"""The Triton back end of the attention kernels. docs/kernels.md describes their design."""

from collections import defaultdict
from typing import Any

import torch
import triton
from torch import Tensor

from forerun.kernels.arguments import strided
from forerun.kernels.attention.plan import AttentionKind, PagedPlan
from forerun.kernels.attention.pools import Pools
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
from forerun.kernels.attention.triton_backend.config import (
    MAX_HEAD_SIZE,
    MAX_SPLITS,
    configure,
    count_splits,
)
from forerun.kernels.attention.triton_backend.tiles import count_tiles
from forerun.kernels.attention.triton_backend.tree_mask import WORD, pack_tree_kernel

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_STORED_ELEMENTS = _MOVED_ELEMENTS = 1024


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
    )


def paged_attention(queries: Tensor, pools: Pools, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    keys, values = pools.split(pools.tensors)
    kv_heads, value_size = values.shape[-2:]
    if queries.dtype not in _DTYPES:
        raise TypeError(f"Triton attention takes one of {_DTYPES}, got {queries.dtype}")
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"Triton attention takes head sizes up to {MAX_HEAD_SIZE}, "
            f"got {key_size} for keys and {value_size} for values"
        )
    layout = plan.layout
    max_rows, max_cells = layout.max_seqlen_q, plan.max_seqlen_k
    if kind.window is not None:
        max_cells = min(max_cells, kind.window + max_rows)
    group = heads // kv_heads
    config = configure(key_size, value_size, queries.element_size(), max_rows * group)
    programs = count_tiles(layout, group, config.tile) * kv_heads
    splits = count_splits(programs, max_cells, config)

    out = queries.new_empty(num_rows, heads, value_size)
    shape = (num_rows, heads, splits) if splits > 1 else (1,)
    partials = queries.new_empty((*shape, value_size), dtype=torch.float32)
    log_totals = queries.new_empty(shape, dtype=torch.float32)
    paged_attention_kernel[programs, splits](
        **row_arguments(layout),
        **cell_arguments(plan),
        **_tree_arguments(plan, kind.window),
        **strided(queries=queries),
        keys=keys,
        key_strides=paged_strides(keys, plan.page_size),
        values=None if pools.is_latent and config.key_main == config.value_width else values,
        value_strides=paged_strides(values, plan.page_size),
        out=out,
        partials=partials,
        log_totals=log_totals,
        total_rows=num_rows,
        sinks=None if kind.sinks is None else kind.sinks.contiguous(),
        scale=float(kind.scale),
        softcap=None if kind.softcap is None else float(kind.softcap),
        window=kind.window,
        causal=int(kind.causal),
        PAGE_SIZE=plan.page_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEY_MAIN=config.key_main,
        KEY_TAIL=config.key_tail,
        VALUE_WIDTH=config.value_width,
        TILE=config.tile,
        BLOCK=config.block,
        MIN_BLOCKS=config.min_blocks,
        num_warps=config.warps,
        num_stages=config.stages,
        enable_fp_fusion=True,
    )
    if splits > 1:
        combine_splits_kernel[num_rows, heads](
            partials=partials,
            log_totals=log_totals,
            out=out,
            num_real_rows=layout.offsets[-1:],
            splits=splits,
            VALUE_SIZE=value_size,
            VALUE_WIDTH=config.value_width,
            MAX_SPLITS=MAX_SPLITS,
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


def _tree_arguments(plan: PagedPlan, window: int | None) -> dict[str, Any]:
    """Packs the tree's mask, once for all the layers that have this window."""
    layout, tree = plan.layout, plan.layout.tree
    if tree is None:
        return {**strided(tree_starts=None), "packed_tree": None, "num_words": 0}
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
    return {
        **strided(tree_starts=tree.starts),
        "packed_tree": plan.shared[key],
        "num_words": num_words,
    }
