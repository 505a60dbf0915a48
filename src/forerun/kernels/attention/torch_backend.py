"""Paged attention in PyTorch: gather a few requests' cells, then attend densely."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.attention.plan import DISCARD_CELL, ZERO_CELL, AttentionKind, PagedPlan

# Requests are gathered in groups of about this many cells, which stay in the CPU's cache.
GROUP_CELLS = 4096
# In units of one row's attention to one cell: the cost of fetching a cell, and of one more group.
CELL_COST = 4
GROUP_COST = 3500


@dataclass(frozen=True)
class _Group:
    """G neighbouring requests, padded to Q rows and L cells each."""

    query_heads: Tensor  # [G * KV heads * heads per KV head * Q], into the flattened queries
    cells: Tensor  # [G * L], into the pool
    bias: Tensor  # [G, 1, heads per KV head * Q, L], 0 or -inf
    gathered: Tensor  # [G * L, KV heads, Dk + Dv], in memory that all groups and layers reuse
    keys: Tensor  # [G, KV heads, L, Dk], a view of that
    values: Tensor  # [G, KV heads, L, Dv], likewise


def store_kv(keys: Tensor, values: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    cache.index_copy_(0, plan.row_cells, torch.cat([keys, values], dim=-1))


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    signature = (heads, key_size, cache.shape, kind.window, kind.causal, queries.dtype)
    if signature not in plan.shared:
        plan.shared[signature] = _plan_groups(plan, heads, key_size, cache, kind)
    groups, sources = plan.shared[signature]

    flat_queries = queries.reshape(-1, key_size)
    outputs = []
    for group in groups:
        # The heads that share a KV head attend as extra rows, so that KV is read once.
        query = flat_queries.index_select(0, group.query_heads)
        query = query.view(*group.keys.shape[:2], -1, key_size)
        torch.index_select(cache, 0, group.cells, out=group.gathered)
        outputs.append(_attend(query, group.keys, group.values, group.bias, kind).flatten(0, 2))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, sources).view(num_rows, heads, -1)


def move_path(caches: Tensor, plan: PagedPlan, path: Tensor) -> None:
    slots, starts = plan.layout.slots[:, None], plan.layout.starts[:, None]
    accepted = path >= 0
    indices = torch.arange(path.shape[1], device=path.device) * accepted
    sources = plan.pool_cells(slots, starts + path.clamp(min=0))
    targets = torch.where(accepted, plan.pool_cells(slots, starts + indices), DISCARD_CELL)
    caches.index_copy_(1, targets.flatten(), caches.index_select(1, sources.flatten()))


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, kind: AttentionKind) -> Tensor:
    if kind.softcap is None and kind.sinks is None:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=kind.scale)
    scores = query @ key.mT * kind.scale
    if kind.softcap is not None:
        scores = torch.tanh(scores / kind.softcap) * kind.softcap
    scores = (scores + bias).to(torch.promote_types(scores.dtype, torch.float32))
    weights = scores.softmax(-1)
    if kind.sinks is not None:
        kv_heads, rows = query.shape[1:3]
        sinks = kind.sinks.view(kv_heads, -1, 1)
        sinks = sinks.repeat_interleave(rows // sinks.shape[1], dim=1)
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return weights.to(value.dtype) @ value


def _plan_groups(
    plan: PagedPlan, heads: int, key_size: int, cache: Tensor, kind: AttentionKind
) -> tuple[list[_Group], Tensor]:
    """Returns the groups, and [T * heads]: where each row's heads lie in their joined outputs."""
    layout, (kv_heads, cell_size) = plan.layout, cache.shape[1:]
    device = layout.slots.device
    head_ids = torch.arange(heads, device=device)
    runs = list(_neighbours(plan))
    most_cells = max((members.stop - members.start) * cells for members, _, cells in runs)
    scratch = cache.new_empty(most_cells, kv_heads, cell_size)
    groups, padded_rows = [], []
    for members, num_queries, num_cells in runs:
        size = members.stop - members.start
        padded_rows += [num_queries] * size
        # A request with fewer rows repeats its last one.
        rows = layout.offsets[members, None] + torch.arange(num_queries, device=device)
        rows = torch.minimum(rows, layout.last_rows[members, None])
        cells = torch.arange(num_cells, device=device)
        pool_cells = plan.pool_cells(layout.slots[members, None], cells)
        stored = cells <= layout.cells[rows[:, -1:]]
        visible = layout.visible(rows, num_cells, kind.window, kind.causal)
        bias = torch.where(visible, 0.0, -torch.inf).to(cache.dtype)
        gathered = scratch[: size * num_cells]
        by_head = gathered.view(size, num_cells, kv_heads, cell_size).transpose(1, 2)
        groups.append(
            _Group(
                query_heads=(rows[:, None] * heads + head_ids[:, None]).flatten(),
                cells=torch.where(stored, pool_cells, ZERO_CELL).flatten(),
                bias=torch.cat([bias[:, None]] * (heads // kv_heads), dim=2),
                gathered=gathered,
                keys=by_head[..., :key_size],
                values=by_head[..., key_size:],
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
