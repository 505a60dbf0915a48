"""The Triton back end of the attention kernels. docs/kernels.md describes their design."""

import torch
import triton
from torch import Tensor

from forerun.kernels.attention.plan import AttentionKind, PagedPlan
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
from forerun.kernels.attention.triton_backend.tiles import (
    cell_arguments,
    count_tiles,
    row_arguments,
    with_strides,
)
from forerun.kernels.attention.triton_backend.tree_mask import WORD, pack_tree_kernel

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_STORED_ELEMENTS = 2048
_PACKED_ROWS = 16
_MOVED_ROWS, _MOVED_ELEMENTS = 8, 1024


def store_kv(keys: Tensor, values: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    kv_heads, key_size, value_size = *keys.shape[1:], values.shape[2]
    width = triton.next_power_of_2(max(key_size, value_size))
    tile_size = max(1, _STORED_ELEMENTS // width)
    store_kv_kernel[count_tiles(plan.layout, kv_heads, tile_size),](
        *row_arguments(plan.layout),
        *cell_arguments(plan),
        *(keys, keys.stride(), values, values.stride(), cache),
        *(kv_heads, key_size, value_size, plan.page_size, tile_size, width),
    )


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    kv_heads, value_size = cache.shape[1], cache.shape[2] - key_size
    if queries.dtype not in _DTYPES:
        raise TypeError(f"Triton attention takes one of {_DTYPES}, got {queries.dtype}")
    if max(key_size, value_size) > MAX_HEAD_SIZE:
        raise ValueError(
            f"Triton attention takes head sizes up to {MAX_HEAD_SIZE}, "
            f"got {key_size} for keys and {value_size} for values"
        )
    layout = plan.layout
    max_rows, max_cells = max(layout.row_limits), max(plan.cell_limits)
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
    softcap = None if kind.softcap is None else float(kind.softcap)
    paged_attention_kernel[programs, splits](
        *row_arguments(plan.layout),
        *cell_arguments(plan),
        *_tree_arguments(plan, kind.window),
        *(queries, queries.stride(), cache, out, partials, log_totals, num_rows),
        None if kind.sinks is None else kind.sinks.contiguous(),
        *(float(kind.scale), softcap, kind.window, int(kind.causal), plan.page_size),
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
            *(partials, log_totals, out, layout.offsets[-1:], splits),
            *(value_size, config.value_width, MAX_SPLITS),
        )
    return out


def move_path(caches: Tensor, plan: PagedPlan, path: Tensor) -> None:
    cell_size = caches.shape[2] * caches.shape[3]
    width = min(_MOVED_ELEMENTS, triton.next_power_of_2(cell_size))
    move_path_kernel[len(path), len(caches), triton.cdiv(cell_size, width)](
        *cell_arguments(plan),
        *(path, *path.stride(), path.shape[1], caches, caches.stride(0)),
        *(cell_size, plan.page_size, _MOVED_ROWS, width),
    )


def _tree_arguments(plan: PagedPlan, window: int | None) -> tuple[Tensor | int | None, ...]:
    """Packs the tree's mask, once for all the layers that have this window."""
    layout, tree = plan.layout, plan.layout.tree
    if tree is None:
        return None, 0, None, 0
    key, num_nodes = ("packed tree", window), tree.ancestors.shape[1]
    # The tree may begin anywhere in its first word.
    num_words = -(-(num_nodes + WORD.value - 1) // WORD.value)
    if key not in plan.shared:
        packed = tree.starts.new_empty(layout.num_rows, 1 + num_words, dtype=torch.int64)
        pack_tree_kernel[count_tiles(layout, 1, _PACKED_ROWS),](
            *row_arguments(layout),
            *with_strides(layout.starts, tree.starts),
            *(tree.ancestors.view(torch.uint8), *tree.ancestors.stride(), num_nodes),
            *(packed, num_words, window, _PACKED_ROWS),
        )
        plan.shared[key] = packed
    return *with_strides(tree.starts), plan.shared[key], num_words
