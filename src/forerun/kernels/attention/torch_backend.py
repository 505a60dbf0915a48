"""Paged attention in PyTorch: gather a few requests' cells, then attend densely."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.attention.plan import DISCARD_CELL, ZERO_CELL, AttentionKind, PagedPlan

# Requests are gathered in groups of about this many cells, which stay in the CPU's cache.
GROUP_CELLS = 4096
# One more group costs about as much as this many rows of padding.
GROUP_PADDING_ROWS = 8


@dataclass(frozen=True)
class _Group:
    """G neighbouring requests, padded to Q rows and L cells each."""

    query_heads: Tensor  # [G * KV heads * heads per KV head * Q], into the flattened queries
    cells: Tensor  # [G * L], into the pool
    bias: Tensor  # [G, 1, heads per KV head * Q, L], 0 or -inf


def store_kv(keys: Tensor, values: Tensor, cache: Tensor, plan: PagedPlan) -> None:
    cache.index_copy_(0, plan.row_cells, torch.cat([keys, values], dim=-1))


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan, kind: AttentionKind) -> Tensor:
    num_rows, heads, key_size = queries.shape
    kv_heads, cell_size = cache.shape[1:]
    signature = (heads, kv_heads, kind.window, kind.causal, queries.dtype)
    if signature not in plan.shared:
        plan.shared[signature] = _plan_groups(plan, heads, kv_heads, kind, queries.dtype)
    groups, sources = plan.shared[signature]

    flat_queries = queries.reshape(-1, key_size)
    outputs = []
    for group in groups:
        size = len(group.bias)
        # The heads that share a KV head attend as extra rows, so that KV is read once.
        query = flat_queries.index_select(0, group.query_heads).view(size, kv_heads, -1, key_size)
        cells = cache.index_select(0, group.cells).view(size, -1, kv_heads, cell_size)
        key, value = cells.transpose(1, 2).split([key_size, cell_size - key_size], dim=-1)
        outputs.append(_attend(query, key, value, group.bias, kind).flatten(0, 2))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, sources).view(num_rows, heads, -1)


def move_path(caches: Tensor, plan: PagedPlan, path: Tensor) -> None:
    slots, starts = plan.layout.slots[:, None], plan.layout.starts[:, None]
    accepted = path >= 0
    ranks = torch.arange(path.shape[1], device=path.device) * accepted
    sources = plan.pool_cells(slots, starts + path.clamp(min=0))
    targets = torch.where(accepted, plan.pool_cells(slots, starts + ranks), DISCARD_CELL)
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
    plan: PagedPlan, heads: int, kv_heads: int, kind: AttentionKind, dtype: torch.dtype
) -> tuple[list[_Group], Tensor]:
    """Returns the groups, and [T * heads]: where each row's heads lie in their joined outputs."""
    layout = plan.layout
    device = layout.slots.device
    head_ids = torch.arange(heads, device=device)
    groups, padded_rows = [], []
    for members, num_queries, num_cells in _neighbours(plan):
        padded_rows += [num_queries] * (members.stop - members.start)
        # A request with fewer rows repeats its last one.
        rows = layout.offsets[members, None] + torch.arange(num_queries, device=device)
        rows = torch.minimum(rows, layout.last_rows[members, None])
        cells = torch.arange(num_cells, device=device)
        pool_cells = plan.pool_cells(layout.slots[members, None], cells)
        stored = cells <= layout.cells[rows[:, -1:]]
        visible = layout.visible(rows, num_cells, kind.window, kind.causal)
        bias = torch.where(visible, 0.0, -torch.inf).to(dtype)
        groups.append(
            _Group(
                query_heads=(rows[:, None] * heads + head_ids[:, None]).flatten(),
                cells=torch.where(stored, pool_cells, ZERO_CELL).flatten(),
                bias=bias.repeat(1, heads // kv_heads, 1)[:, None],
            )
        )
    limits = torch.tensor(padded_rows, device=device)
    firsts = ((limits.cumsum(0) - limits) * heads)[layout.requests] + layout.ranks
    return groups, (firsts[:, None] + head_ids * limits[layout.requests, None]).flatten()


def _neighbours(plan: PagedPlan) -> Iterator[tuple[slice, int, int]]:
    """Splits the batch into runs of similar row limits: (requests, rows each, cells each)."""
    first = tallest = widest = own_rows = 0
    for index, (rows, cells) in enumerate(
        zip(plan.layout.row_limits, plan.cell_limits, strict=True)
    ):
        size = index - first + 1
        too_large = size * max(widest, cells) > GROUP_CELLS
        too_ragged = size * max(tallest, rows) - own_rows - rows > GROUP_PADDING_ROWS
        if index > first and (too_large or too_ragged):
            yield slice(first, index), tallest, widest
            first, tallest, widest, own_rows = index, 0, 0, 0
        tallest, widest, own_rows = max(tallest, rows), max(widest, cells), own_rows + rows
    yield slice(first, len(plan.cell_limits)), tallest, widest
