"""`match` and `rejection` in one launch, on either of two schedules."""

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import Batch, Output, Rule, Source, kernel
from forerun.kernels.verify.triton_backend.requests import (
    WARP,
    Request,
    arrives_last,
    depth_of,
    open_request,
)
from forerun.kernels.verify.triton_backend.rows import open_rows
from forerun.kernels.verify.triton_backend.rules import decide, summarise_node, thinking_at


@kernel
def verify_serial_kernel(
    batch: Batch,
    signature: int,
    target: Source,
    draft: Source,
    rule: Rule,
    out: Output,
    num_rows: int,
    width: int,
    max_depth: int,
    config: tl.constexpr,
) -> None:
    """Grid (B,). A program walks its request's path, and reads no other row."""
    request = open_request(batch, signature, tl.program_id(0), num_rows, width, max_depth)
    unit = batch.scratch + request.index * config.unit
    node, length, token, child = 0, 0, 0, 0
    while (length == 0) | (child > 0):
        node = child
        row, draft_row = open_rows(request, node, length, unit, config)
        summarise_node(target, draft, row, draft_row, 0, 1, config)
        tl.debug_barrier()
        token, child = decide(target, draft, rule, row, draft_row, config)
        emit(out, request, width, length, node, token)
        length += 1
        tl.debug_barrier()
    finish(out, rule, request, width, length, node, token, config)


@kernel
def verify_parallel_kernel(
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
    skips: int,
    config: tl.constexpr,
) -> None:
    """Grid (B * splits, nodes). Every node is decided, whether or not the walk will reach it.

    The last program to summarise its split of a node decides that node. The last to decide a
    node of a request follows the decisions from the root. With `skips`, a chain's programs do
    nothing once an earlier node is known to stop the walk, which saves time and changes no result.
    """
    node, nodes = tl.program_id(1), tl.num_programs(1)
    request = open_request(batch, signature, tl.program_id(0) // splits, num_rows, width, max_depth)
    units = batch.scratch + request.index * nodes * config.unit
    # A counter for the request, a mark for its earliest stop, and a counter for each node.
    counters = batch.arrivals + request.index * (nodes + 2)
    depth = depth_of(request, node, config)
    row, draft_row = open_rows(request, node, depth, units + node * config.unit, config)

    if _is_needed(counters + 1, nodes - node, depth, skips):
        summarise_node(target, draft, row, draft_row, tl.program_id(0) % splits, splits, config)
    if arrives_last(counters + 2 + node, splits):
        # The mark only grows, so if any split was skipped, this is skipped too.
        if _is_needed(counters + 1, nodes - node, depth, skips):
            token, child = decide(target, draft, rule, row, draft_row, config)
            outcome = row.unit.to(tl.pointer_type(tl.int32))
            tl.store(outcome, token)
            tl.store(outcome + 1, child)
            if (skips != 0) & (child == 0):
                tl.atomic_max(counters + 1, nodes - node, sem="relaxed")
        if arrives_last(counters, nodes):
            tl.store(counters + 1, 0)
            _follow_decisions(out, rule, request, width, units, nodes, config)


@triton.jit
def _is_needed(mark: tl.tensor, height: tl.tensor, depth: tl.tensor, skips: tl.tensor) -> tl.tensor:
    needed = depth >= 0
    if (skips != 0) & (depth > 0):
        # The mark may be changing. An atomic gives all threads one value; a load would not.
        needed = tl.atomic_max(mark, 0, sem="relaxed") <= height
    return needed


@triton.jit
def _follow_decisions(
    out: Output,
    rule: Rule,
    request: Request,
    width: tl.tensor,
    units: tl.tensor,
    nodes: tl.tensor,
    config: tl.constexpr,
) -> None:
    node, length, token, child = 0, 0, 0, 0
    while (length == 0) | (child > 0):
        # A child comes after its parent. Skipped nodes hold anything, but no decision leads there.
        indices, end = child + tl.arange(0, WARP), tl.cast(child, tl.int32) + WARP
        outcomes = units.to(tl.pointer_type(tl.int32)) + indices * config.unit
        tokens = tl.load(outcomes, indices < nodes, 0)
        children = tl.load(outcomes + 1, indices < nodes, 0)
        while (length == 0) | ((child > 0) & (child < end)):
            node = child
            token = tl.sum(tl.where(indices == node, tokens, 0))
            child = tl.sum(tl.where(indices == node, children, 0))
            emit(out, request, width, length, node, token)
            length += 1
    finish(out, rule, request, width, length, node, token, config)


@triton.jit
def emit(
    out: Output,
    request: Request,
    width: tl.tensor,
    depth: tl.tensor,
    node: tl.tensor,
    token: tl.tensor,
) -> None:
    place = request.index * (width + 1) + depth
    tl.store(out.tokens + place, tl.maximum(token, 0))
    tl.store(out.path + place, node)


@triton.jit
def finish(
    out: Output,
    rule: Rule,
    request: Request,
    width: tl.tensor,
    length: tl.tensor,
    node: tl.tensor,
    token: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Completes the output of a request whose last `token` came from `node`."""
    for start in range(length, width + 1, WARP):
        depths = start + tl.arange(0, WARP)
        tl.store(out.tokens + request.index * (width + 1) + depths, -1, depths <= width)
        tl.store(out.path + request.index * (width + 1) + depths, -1, depths <= width)
    tl.store(out.lengths + request.index, length)
    tl.store(out.error + request.index, token < 0)
    if rule.thinking is not None:
        token = tl.maximum(token, 0)
        thinking = thinking_at(rule, request, node, config) | (token == rule.begin_token)
        tl.store(out.thinking + request.index, thinking & (token != rule.end_token))
