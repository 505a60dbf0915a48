"""Paged attention in PyTorch: gather a few requests' cells, then attend densely."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.kernels.attention.dense import ProductAttention, attend, takes_products
from forerun.kernels.attention.plan import AttentionKind, PagedPlan
from forerun.kernels.attention.pools import Pools
from forerun.kernels.rounding import round_up

# Requests are gathered in groups of about this many cells, which stay in the CPU's cache.
GROUP_CELLS = 4096
# In units of one row's attention to one cell: the cost of fetching a cell, and of one more group.
CELL_COST = 4
GROUP_COST = 3500


class _Group(NamedTuple):
    """G neighbouring requests, padded to Q rows and L cells each."""

    query_heads: Tensor  # [G * KV heads * heads per KV head * Q], into the flattened queries
    cells: Tensor  # [G * L], into the pool
    bias: Tensor  # [G, 1, heads per KV head * Q, L], 0 or -inf
    gathered: list[Tensor]  # [G * L, KV heads, D] of each pool; groups and layers reuse the memory
    keys: Tensor  # [G, KV heads, L, Dk], a view of that
    values: Tensor  # [G, KV heads, L, Dv], likewise
    attend: Callable[..., Tensor]


def store_kv(keys: Tensor, values: Tensor, pools: Pools, plan: PagedPlan) -> None:
    halves = [torch.cat([keys, values], dim=-1)] if pools.value_channels.start else [keys, values]
    if plan.layout.num_rows > len(plan.layout.row_limits):
        # There may be padding rows. Each writes the last real row again, as no cell is spare.
        if "stored rows" not in plan.shared:
            plan.shared["stored rows"] = plan.layout.is_real.cumsum(0) - 1
        halves = [rows.index_select(0, plan.shared["stored rows"]) for rows in halves]
    for pool, rows in zip(pools.tensors, halves, strict=False):
        _write(pool, 0, plan.row_cells, rows)


def paged_attention(queries: Tensor, pools: Pools, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    sizes = (heads, key_size, pools.value_size, pools.tensors[0].shape[-2:], len(pools.tensors))
    signature = (sizes, kind.window, kind.causal, kind.anchored, kind.is_plain, queries.dtype)
    if signature not in plan.shared:
        plan.shared[signature] = _plan_groups(plan, heads, pools, kind)
    groups, sources = plan.shared[signature]

    flat_queries = queries.reshape(-1, key_size)
    outputs = []
    for group in groups:
        # The heads that share a KV head attend as extra rows, so that KV is read once.
        query = flat_queries.index_select(0, group.query_heads)
        query = query.view(*group.keys.shape[:2], -1, key_size)
        for pool, gathered in zip(pools.tensors, group.gathered, strict=True):
            _read(pool, 0, group.cells, gathered)
        outputs.append(
            group.attend(query, group.keys, group.values, group.bias, kind).flatten(0, 2)
        )
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, sources).view(num_rows, heads, -1)


def move_path(stacks: list[Tensor], plan: PagedPlan, path: Tensor) -> None:
    slots, starts = plan.layout.slots[:, None], plan.layout.starts[:, None]
    # A path's padding moves its first row onto itself.
    indices = torch.arange(path.shape[1], device=path.device) * (path >= 0)
    sources = plan.pool_cells(slots, starts + path.clamp(min=0)).flatten()
    targets = plan.pool_cells(slots, starts + indices).flatten()
    for stack in stacks:
        _write(stack, 1, targets, _read(stack, 1, sources))


def _read(pool: Tensor, dim: int, cells: Tensor, out: Tensor | None = None) -> Tensor:
    """`index_select` of the cells that lie along `dim`, or in a paged pool along the next too."""
    if pool.ndim == dim + 3:
        return torch.index_select(pool, dim, cells, out=out)
    rows = pool[..., cells // pool.shape[-3], cells % pool.shape[-3], :, :]
    return rows if out is None else out.copy_(rows)


def _write(pool: Tensor, dim: int, cells: Tensor, rows: Tensor) -> None:
    if pool.ndim == dim + 3:
        pool.index_copy_(dim, cells, rows)
    else:
        pool[..., cells // pool.shape[-3], cells % pool.shape[-3], :, :] = rows


def _plan_groups(
    plan: PagedPlan, heads: int, pools: Pools, kind: AttentionKind
) -> tuple[list[_Group], Tensor]:
    """Returns the groups, and [T * heads]: where each row's heads lie in their joined outputs."""
    layout, kv_heads = plan.layout, pools.tensors[0].shape[-2]
    device = layout.slots.device
    head_ids = torch.arange(heads, device=device)
    runs: list[tuple[slice, int, int, Callable[..., Tensor]]] = []
    by_products = ProductAttention()
    for members, height, width in _neighbours(plan):
        if takes_products(pools.tensors[0], kind, height * heads // kv_heads, width):
            # oneDNN compiles for each shape.
            runs.append((members, height, round_up(width, bits=4), by_products))
        else:
            runs.append((members, height, width, attend))
    most_cells = max((members.stop - members.start) * cells for members, _, cells, _ in runs)
    scratch = [pool.new_empty(most_cells, *pool.shape[-2:]) for pool in pools.tensors]
    groups, padded_rows = [], []
    for members, num_queries, num_cells, method in runs:
        size = members.stop - members.start
        if heads == kv_heads and scratch[0].dtype == torch.bfloat16:
            # PyTorch's bfloat16 attention takes five times as long for one row as for two.
            num_queries = max(num_queries, 2)
        padded_rows += [num_queries] * size
        # A request with fewer rows repeats its last one.
        rows = layout.offsets[members, None] + torch.arange(num_queries, device=device)
        rows = torch.minimum(rows, layout.last_rows[members, None])
        visible = layout.visible(
            rows, num_cells, None if kind.anchored else kind.window, kind.causal
        )
        if kind.anchored:
            visible &= layout.visible(rows[:, :1], num_cells, kind.window, causal=False)
        # A cell that no row sees may hold NaN, which a weight of 0 wouldn't silence, or lie on no
        # page. The request's last cell is read in its place.
        cells = torch.arange(num_cells, device=device)
        cells = cells.where(visible.view(torch.uint8).amax(1).bool(), layout.cells[rows[:, -1:]])
        bias = torch.where(visible, 0.0, -torch.inf).to(scratch[0].dtype)
        gathered = [each[: size * num_cells] for each in scratch]
        keys, values = pools.split(
            [each.unflatten(0, (size, -1)).transpose(1, 2) for each in gathered]
        )
        groups.append(
            _Group(
                query_heads=(rows[:, None] * heads + head_ids[:, None]).flatten(),
                cells=plan.pool_cells(layout.slots[members, None], cells).flatten(),
                bias=torch.cat([bias[:, None]] * (heads // kv_heads), dim=2),
                gathered=gathered,
                keys=keys,
                values=values,
                attend=method,
            )
        )
    limits = torch.tensor(padded_rows, device=device)
    firsts = ((limits.cumsum(0) - limits) * heads)[layout.requests] + layout.row_indices
    return groups, (firsts[:, None] + head_ids * limits[layout.requests, None]).flatten()


def _neighbours(plan: PagedPlan) -> Iterator[tuple[slice, int, int]]:
    """Splits the batch into runs of similar limits: (requests, rows each, cells each)."""
    first = tallest = widest = own_cost = 0
    for index, (rows, cells) in enumerate(
        zip(plan.layout.row_limits, plan.cell_limits, strict=True)
    ):
        cost = cells * (CELL_COST + rows)
        padded_cells = (index - first + 1) * max(widest, cells)
        waste = padded_cells * (CELL_COST + max(tallest, rows)) - own_cost - cost
        if index > first and (padded_cells > GROUP_CELLS or waste > GROUP_COST):
            yield slice(first, index), tallest, widest
            first, tallest, widest, own_cost = index, 0, 0, 0
        tallest, widest, own_cost = max(tallest, rows), max(widest, cells), own_cost + cost
    yield slice(first, len(plan.cell_limits)), tallest, widest
