"""Launchers of the sparse kernels.

A request has one entry for each `ratio` of its cells, which a row sees once it sees the last of
them. A pool of entries is [pool cells // `entry_spacing`, D]: an entry's row is that last cell's
place in the pool, divided by the spacing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.attention import PagedPlan
from forerun.kernels.sparse import torch_backend

# A long prompt's rows are scored in groups that have about this many scores.
MAX_SCORES = 1 << 25


class Selection(NamedTuple):
    """Row t sees the first `counts[t]` of the pool's rows `places[t]`. The rest aren't read."""

    places: Tensor
    counts: Tensor


def entry_spacing(ratio: int, page_size: int) -> int:
    """How many cells of a page share one row of a pool of entries."""
    return math.gcd(ratio, page_size)


def all_entries(plan: PagedPlan, ratio: int) -> Selection:
    """Every entry that each row of a pass with no tree may see."""
    if plan.layout.tree is not None:
        raise ValueError("each branch of a tree would have entries of its own")
    if (key := ("all entries", ratio)) not in plan.shared:
        slots, counts = _visible(plan, ratio)
        entries = torch.arange(_most_entries(plan, ratio), device=slots.device)
        plan.shared[key] = Selection(_places(plan, slots[:, None], entries, ratio), counts)
    return plan.shared[key]


def best_entries(
    queries: Tensor, weights: Tensor, keys: Tensor, plan: PagedPlan, count: int, ratio: int = 1
) -> Selection:
    """Each row's `count` best visible entries, by the sum over heads of weight * ReLU(query . key).

    Args:
        queries: [T, heads, D].
        weights: [T, heads].
        keys: A pool of entries, with this pass's stored already.
    """
    layout, tree, width = plan.layout, plan.layout.tree, _most_entries(plan, ratio)
    check_tensor("queries", queries, (layout.num_rows, None, keys.shape[1]), keys.dtype)
    check_tensor("weights", weights, queries.shape[:2])
    if ratio > 1 and (tree is not None or width <= count):
        return all_entries(plan, ratio)
    slots, counts = _visible(plan, ratio)
    if tree is not None:
        nodes = torch.arange(tree.ancestors.shape[1], device=slots.device)
        # The scores have a spare last column, for what needs no hiding.
        hidden = (tree.starts[layout.requests, None] + nodes).masked_fill(tree.ancestors, width)
        hidden = hidden.clamp(max=width)
    best, step = [], max(MAX_SCORES // width, 1)
    for first in range(0, layout.num_rows, step):
        rows = slice(first, first + step)
        scores = backend.choose(torch_backend, keys).score_entries(
            queries[rows],
            weights[rows],
            keys,
            plan.page_table,
            slots[rows],
            counts[rows],
            plan.page_size,
            ratio,
            entry_spacing(ratio, plan.page_size),
            width + 1,
        )
        if tree is not None:
            scores.scatter_(1, hidden[rows], -torch.inf)
        best.append(scores[:, :width].topk(min(count, width)))
    scores, entries = best[0] if len(best) == 1 else map(torch.cat, zip(*best, strict=True))
    places = _places(plan, slots[:, None], entries, ratio)
    return Selection(places, (scores != -torch.inf).sum(1))


def sparse_attention(
    queries: Tensor,
    sources: Sequence[tuple[Tensor, Selection]],
    value_size: int,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends all heads of each row to its selections, in one softmax.

    Args:
        queries: [T, heads, D].
        sources: Pools of keys [any, D], whose first `value_size` channels are the values too.
        sinks: [heads], a score that joins each head's softmax and has no value.

    Returns:
        [T, heads, value_size]; zeros for a row that selects nothing.
    """
    num_rows, heads, size = queries.shape
    check_tensor("sinks", sinks, (heads,))
    for pool, (places, counts) in sources:
        check_tensor("a pool", pool, (None, size), queries.dtype)
        check_tensor("places", places, (num_rows, None))
        check_tensor("counts", counts, (num_rows,))
    filled = [(pool, *selection) for pool, selection in sources if selection.places.shape[1]]
    attend = backend.choose(torch_backend, queries).sparse_attention
    return attend(queries, filled, value_size, scale, sinks)


def _visible(plan: PagedPlan, ratio: int) -> tuple[Tensor, Tensor]:
    """Each row's slot, and the number of entries up to its cell."""
    layout = plan.layout
    return layout.slots[layout.requests], (layout.cells + 1) // ratio


def _most_entries(plan: PagedPlan, ratio: int) -> int:
    """An upper bound on any request's entries."""
    return min(plan.max_seqlen_k, plan.page_table.shape[1] * plan.page_size) // ratio


def _places(plan: PagedPlan, slots: Tensor, entries: Tensor, ratio: int) -> Tensor:
    """Where the given entries of the given slots lie in their pool. The arguments broadcast."""
    last_cells = entries * ratio + (ratio - 1)
    return plan.pool_cells(slots, last_cells) // entry_spacing(ratio, plan.page_size)
