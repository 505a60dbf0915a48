"""Block verification, in two launches: it needs every ratio before it can weigh any residual."""

import triton
import triton.language as tl

from forerun.kernels.verify import schedule
from forerun.kernels.verify.triton_backend.arguments import Batch, Output, Rule, Source, kernel
from forerun.kernels.verify.triton_backend.distribution import Distribution, settle, weigh
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.requests import (
    Request,
    arrives_last,
    load_draft,
    open_request,
)
from forerun.kernels.verify.triton_backend.rows import Row, open_rows, read, tile_span
from forerun.kernels.verify.triton_backend.rules import (
    acceptance_uniform,
    can_follow,
    draw_last,
    forced_count,
    judge_draft,
    summarise_node,
)
from forerun.kernels.verify.triton_backend.walk import emit, finish

# A node's facts: p and q, three floats each; its draft's ratio; at the root, a counter.
_RATIO = tl.constexpr(6)
_COUNTER = tl.constexpr(7)
_PARTIAL_SUMS = tl.constexpr(schedule.FACTS)


@kernel
def block_ratios_kernel(
    batch: Batch,
    signature: int,
    target: Source,
    draft: Source,
    num_rows: int,
    width: int,
    max_depth: int,
    splits: int,
    config: tl.constexpr,
) -> None:
    """Grid (B * splits, max_depth + 1). Writes each node's facts."""
    request = open_request(batch, signature, tl.program_id(0) // splits, num_rows, width, max_depth)
    node = tl.program_id(1)
    number = request.index * (max_depth + 1) + node
    row, draft_row = open_rows(request, node, node, batch.scratch + number * config.unit, config)
    if node <= request.max_depth:
        summarise_node(target, draft, row, draft_row, tl.program_id(0) % splits, splits, config)
        if arrives_last(batch.arrivals + number, splits):
            p = settle(target, row, True, config)
            ratio, q = judge_draft(target, draft, row, draft_row, p, config)
            for field in tl.static_range(3):
                tl.store(row.unit + field, p[field])
                tl.store(row.unit + 3 + field, q[field])
            tl.store(row.unit + _RATIO, ratio)
            tl.store(row.unit + _COUNTER, 0.0)


@kernel
def block_accept_kernel(
    batch: Batch,
    signature: int,
    target: Source,
    draft: Source,
    rule: Rule,
    out: Output,
    num_rows: int,
    width: int,
    max_depth: int,
    splits: int,
    config: tl.constexpr,
) -> None:
    """Grid (B * splits, max(1, max_depth - 1)). Sums the residuals after 1, 2, ... drafts.

    The last program of a request then keeps the longest prefix that passes.
    """
    request = open_request(batch, signature, tl.program_id(0) // splits, num_rows, width, max_depth)
    units = batch.scratch + request.index * (max_depth + 1) * config.unit
    node, split = tl.program_id(1) + 1, tl.program_id(0) % splits
    if _depends_on_residual(request, units, node, config):
        row, draft_row = open_rows(request, node, node, units + node * config.unit, config)
        carried = _carried(units, node, config)
        spare = _sum_residual(target, draft, row, draft_row, carried, split, splits, config)
        tl.store(row.unit + _PARTIAL_SUMS + split, spare)

    counter = (units + _COUNTER).to(tl.pointer_type(tl.int32))
    if arrives_last(counter, splits * tl.num_programs(1)):
        if rule.forced_whole is None:
            count = _longest_passing(request, units, splits, config)
        else:
            count = _forced_length(target, rule, request, units, config)
        for depth in range(count):
            accepted, _ = load_draft(request, depth, config)
            emit(out, request, width, depth, depth, accepted)
        row, draft_row = open_rows(request, count, count, units + count * config.unit, config)
        p, q = _load_distribution(row.unit), _load_distribution(row.unit + 3)
        ratio, carried = tl.load(row.unit + _RATIO), _carried(units, count, config)
        token = draw_last(target, draft, row, draft_row, p, q, ratio, carried, config)
        emit(out, request, width, count, count, token)
        finish(out, rule, request, width, count + 1, count, token, config)


@triton.jit
def _load_distribution(facts: tl.tensor) -> Distribution:
    return Distribution(tl.load(facts), tl.load(facts + 1), tl.load(facts + 2))


@triton.jit
def _carried(units: tl.tensor, count: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """w after `count` drafts, where w = min(1, w * ratio) at each. 0 past the chain's end."""
    carried = 1.0
    for node in range(count):
        ratio = tl.maximum(tl.load(units + node * config.unit + _RATIO), 0.0)
        carried = tl.where(carried > 0, tl.minimum(carried * ratio, 1.0), 0.0)
    return carried


@triton.jit
def _depends_on_residual(
    request: Request, units: tl.tensor, node: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Whether the test of `node` drafts needs its residual. Its threshold is at most w."""
    depends = False
    if node < request.max_depth:
        carried = _carried(units, node, config)
        depends = (acceptance_uniform(request, node - 1) < carried) & (carried < 1)
        depends &= tl.load(units + node * config.unit + _RATIO) >= 0
    return depends


@triton.jit
def _sum_residual(
    target: Source,
    draft: Source,
    row: Row,
    draft_row: Row,
    carried: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """One split's part of the sum of (carried * p - q)+."""
    p, q = _load_distribution(row.unit), _load_distribution(row.unit + 3)
    factor = carried * q.total / p.total
    size: tl.constexpr = config.tile * BLOCK
    spare = 0.0
    first_tile, end_tile = tile_span(target.size, split, splits, config)
    for tile in tl.range(first_tile, end_tile, num_stages=2):
        first = tile * size
        tokens = first + tl.arange(0, size)
        wanted = weigh(read(target, row, tokens, first, first + size, config), row, p)
        covered = weigh(read(draft, draft_row, tokens, first, first + size, config), draft_row, q)
        spare += tl.sum(tl.maximum(wanted * factor - covered, 0.0))
    return spare / q.total


@triton.jit
def _longest_passing(
    request: Request, units: tl.tensor, splits: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    count, node = 0, request.max_depth
    indices = tl.arange(0, 32)
    while node > count:
        threshold = _carried(units, node, config)
        if _depends_on_residual(request, units, node, config):
            sums = units + node * config.unit + _PARTIAL_SUMS
            spare = tl.sum(tl.load(sums + indices, indices < splits, 0.0))
            threshold = spare / (spare + (1 - threshold))
        count = tl.where(acceptance_uniform(request, node - 1) < threshold, node, 0)
        node -= 1
    return count


@triton.jit
def _forced_length(
    target: Source, rule: Rule, request: Request, units: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    count, length = 0, tl.minimum(forced_count(rule, request), request.max_depth)
    while count < length:
        row, _ = open_rows(request, count, count, units + count * config.unit, config)
        if can_follow(target, row, _load_distribution(row.unit), config):
            count += 1
        else:
            length = count
    return count
