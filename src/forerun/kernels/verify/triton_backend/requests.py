"""One request as a program sees it, and the meeting of programs that share it."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import FEATURE_BITS, Batch

WARP = tl.constexpr(32)
"""How many nodes are looked at together. A reduction over so few needs no barrier."""


class Request(NamedTuple):
    index: tl.tensor
    slot: tl.tensor
    position: tl.tensor
    first_row: tl.tensor
    usable: tl.tensor
    """False if the slot or the rows don't exist, or a captured graph lacks one of its options."""
    num_drafts: tl.tensor
    max_depth: tl.tensor
    drafts: tl.tensor
    parents: tl.tensor
    key: tl.tensor
    greedy: tl.tensor
    scale: tl.tensor
    """log2(e) / temperature, or log2(e) if greedy."""
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor
    repetition: tl.tensor
    presence: tl.tensor
    frequency: tl.tensor
    first_stop_position: tl.tensor
    num_biased: tl.tensor


@triton.jit
def open_request(
    batch: Batch,
    signature: tl.tensor,
    index: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    max_depth: tl.tensor,
) -> Request:
    """Request `index` of a batch whose draft tensors are `width` wide."""
    index = index.to(tl.int64)
    slot = index if batch.slots is None else tl.load(batch.slots + index).to(tl.int64)
    usable = (slot >= 0) & (slot < batch.num_slots)
    slot = tl.where(usable, slot, 0)
    first_row = tl.cast(0, tl.int64)
    num_drafts = tl.cast(width, tl.int32)
    if batch.offsets is not None:
        first = tl.load(batch.offsets + index).to(tl.int64)
        end = tl.load(batch.offsets + index + 1).to(tl.int64)
        usable &= (first >= 0) & (first < end) & (end <= num_rows)
        first_row = tl.where(usable, first, 0)
        num_drafts = tl.where(usable, tl.minimum(end - first - 1, width), 0).to(tl.int32)

    # The rows of these tables are listed by FloatField and IntField. Unused loads are dropped.
    floats, ints, stride = batch.floats + slot, batch.ints + slot, batch.num_slots
    usable &= (tl.load(ints + 4 * stride) & ~signature) == 0
    usable &= tl.load(ints + 5 * stride) <= signature >> FEATURE_BITS
    temperature = tl.load(floats)
    drafts = batch.drafts + index * width
    return Request(
        index,
        slot,
        tl.load(batch.positions + index).to(tl.int64),
        first_row,
        usable,
        num_drafts,
        tl.minimum(max_depth, num_drafts),
        drafts,
        drafts if batch.parents is None else batch.parents + index * width,
        tl.load(ints),
        temperature == 0,
        tl.div_rn(1.4426950408889634, tl.where(temperature == 0, 1.0, temperature)),
        tl.load(ints + stride).to(tl.int32),
        tl.load(floats + stride),
        tl.load(floats + 2 * stride),
        # The launch may have only a stand-in for the history or the biases that these would read.
        tl.where(usable, tl.load(floats + 3 * stride), 1.0),
        tl.where(usable, tl.load(floats + 4 * stride), 0.0),
        tl.where(usable, tl.load(floats + 5 * stride), 0.0),
        tl.load(ints + 2 * stride),
        tl.where(usable, tl.load(ints + 3 * stride), 0).to(tl.int32),
    )


@triton.jit
def load_draft(
    request: Request, index: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The token and the parent of draft `index`, scalar or vector; -1 where there is none."""
    exists = index < request.num_drafts
    token = tl.load(request.drafts + index, exists, -1)
    exists &= (token >= 0) & (token <= 2**31 - 1)
    parent = index
    if config.tree:
        parent = tl.load(request.parents + index, exists, -1)
        exists &= (parent >= 0) & (parent <= index)
    return tl.where(exists, token, -1).to(tl.int32), tl.where(exists, parent, -1).to(tl.int32)


@triton.jit
def depth_of(request: Request, node: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """How many drafts lead to `node`, or -1 if no walk can reach it."""
    depth = 0
    while node > 0:
        _, node = load_draft(request, node - 1, config)
        depth += 1
    return tl.where((node == 0) & (depth <= request.max_depth), depth, -1)


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True for the last of `expected` programs to get here, which sees all that they wrote.

    No program waits for another, so their order can't matter. The last one leaves the counter
    at zero for the next launch.
    """
    # One thread runs the atomic. The barrier puts the other threads' stores before it.
    tl.debug_barrier()
    last = expected == 1
    if expected > 1:
        last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
        tl.store(counter, 0, last)
        tl.debug_barrier()
    return last
