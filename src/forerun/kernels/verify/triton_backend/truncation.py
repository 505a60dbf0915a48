"""The exact top-k, top-p and min-p cut-off of a summarised row, with no sort.

The summary bounds the cut-off from below. One sweep of the blocks that reach the bound then
shortlists the logits above it, and bisection in registers finishes. If too many qualify, as in
a flat row, further sweeps halve the range until few enough are left, or only ties.

Bisection runs over keys: integers in the order of the floats that a row can hold.
"""

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import Source
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.rows import Row, read


@triton.jit
def to_key(value: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)) >> shift).to(tl.int64)


@triton.jit
def to_floor(key: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    """The lowest float32 that has `key`."""
    bits = key.to(tl.int32) << shift
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def truncate(
    source: Source,
    row: Row,
    tops: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    needs_total: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest logit that stays in and, if `needs_total`, the weight of all that do."""
    # A 16-bit logit leaves float32's low bits clear, and the search need not resolve them.
    edited: tl.constexpr = source.biases is not None or source.counts is not None
    mantissa: tl.constexpr = source.logits.dtype.element_ty.fp_mantissa_width
    shift: tl.constexpr = 0 if edited or mantissa > 23 else 23 - mantissa

    cut, total = _top_k_then_top_p(source, row, tops, masses, best, shift, config)
    min_p_cut = best + tl.log2(row.request.min_p) / row.scale
    if min_p_cut > cut:
        cut = min_p_cut
        if needs_total:
            total = sweep(source, row, tops, best, cut, None, config)[2]
    return cut, total


@triton.jit
def _top_k_then_top_p(
    source: Source,
    row: Row,
    tops: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    shift: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top_k, top_p = row.request.top_k, row.request.top_p
    highest = to_key(best, shift)
    # Below 2**-150, a weight is zero.
    cut = _key_of_weight(-150.0, best, row, shift)
    total = tl.sum(masses)
    shortlisted = 0
    shortlist_has_all = False

    has_top_k = (top_k > 0) & (top_k < source.size)
    for stage in range(tl.where(has_top_k, 0, 1), tl.where(top_p < 1, 2, 1)):
        by_mass = stage == 1
        goal = tl.where(by_mass, top_p * total, top_k.to(tl.float32))
        # The answer is the highest key in low..high at which the amount reaches the goal.
        low, high = cut, highest
        count_above, mass_above = 0.0, 0.0
        found = shortlist_has_all
        if not found:
            # Tokens under this weight can't add up to the mass that top-p drops.
            slight = tl.minimum(tl.log2(tl.maximum(total - goal, 0.0) / source.size), 0.0)
            low = tl.where(by_mass, tl.maximum(low, _key_of_weight(slight, best, row, shift)), low)
            pivot = _bound_from_summary(row, tops, masses, best, by_mass, goal, low, high, shift)
            sweeps = 0
            swept_low = False
            while ~found & ((low < high) | ~swept_low):
                floor, ceiling = to_floor(pivot, shift), to_floor(high + 1, shift)
                shortlisted, count, mass = sweep(source, row, tops, best, floor, ceiling, config)
                if (tl.where(by_mass, mass, count) >= goal) | (pivot == low):
                    low, total = pivot, mass
                    swept_low = True
                    found = shortlisted <= config.capacity
                else:
                    high, count_above, mass_above = pivot - 1, count, mass
                sweeps += 1
                pivot = _next_pivot(low, high, sweeps, shift)
            shortlist_has_all = found & (high == highest)
        cut = low
        if found:
            entries = tl.arange(0, config.capacity)
            logits = tl.load(
                row.unit + config.shortlist_at + entries, entries < shortlisted, -float("inf")
            )
            weights = tl.exp2((logits - best) * row.scale)
            wanted = goal - tl.where(by_mass, mass_above, count_above)
            cut = _bisect(logits, tl.where(by_mass, weights, 1.0), wanted, low, high, shift)
            total = mass_above + tl.sum(tl.where(logits >= to_floor(cut, shift), weights, 0.0))
    return to_floor(cut, shift), total


@triton.jit
def _key_of_weight(
    log2_weight: tl.tensor, best: tl.tensor, row: Row, shift: tl.constexpr
) -> tl.tensor:
    return to_key(tl.maximum(best + log2_weight / row.scale, -3.4028234663852886e38), shift)


@triton.jit
def _bound_from_summary(
    row: Row,
    tops: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    by_mass: tl.tensor,
    goal: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.constexpr,
) -> tl.tensor:
    """A high key at which the summary alone shows that the goal is reached, or else `low`."""
    top_weights = tl.exp2((tops - best) * row.scale)
    while high - low >= 1 << (16 - shift):
        middle = (low + high + 1) >> 1
        floor = to_floor(middle, shift)
        # A block that reaches the floor has at most BLOCK - 1 tokens under it.
        sure_mass = tl.maximum(top_weights, masses - tl.exp2((floor - best) * row.scale) * BLOCK)
        reached = tl.sum(tl.where(tops >= floor, tl.where(by_mass, sure_mass, 1.0), 0.0)) >= goal
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def _next_pivot(
    low: tl.tensor, high: tl.tensor, sweeps: tl.tensor, shift: tl.constexpr
) -> tl.tensor:
    # Keys crowd around zero, so halving by value is quicker. Halving by key is sure to end.
    by_value = to_key(0.5 * to_floor(low, shift) + 0.5 * to_floor(high, shift), shift)
    pivot = tl.where(sweeps < 12, by_value, (low + high + 1) >> 1)
    return tl.minimum(tl.maximum(pivot, low + 1), high)


@triton.jit
def _bisect(
    logits: tl.tensor,
    amounts: tl.tensor,
    goal: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.constexpr,
) -> tl.tensor:
    while low < high:
        middle = (low + high + 1) >> 1
        reached = tl.sum(tl.where(logits >= to_floor(middle, shift), amounts, 0.0)) >= goal
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def sweep(
    source: Source,
    row: Row,
    tops: tl.tensor,
    best: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Reads the blocks that reach `floor`, and shortlists their logits in `floor:ceiling`.

    Returns:
        The shortlist's length, which may exceed what it holds, and is 0 if `ceiling` is None.
        Then the count and the weight of all logits from `floor` up.
    """
    reaching = (tops >= floor).to(tl.int32)
    num_blocks = tl.sum(reaching)
    block_list = (row.unit + config.block_list_at).to(tl.pointer_type(tl.int32))
    places = tl.cumsum(reaching, 0) - 1
    tl.debug_barrier()
    tl.store(block_list + places, tl.arange(0, config.padded_blocks), reaching != 0)
    tl.debug_barrier()

    gather: tl.constexpr = config.gather
    cells = tl.arange(0, gather * BLOCK)
    # Hiding that lanes are adjacent gives each thread one lane, as the scattered store needs.
    lanes = tl.max_contiguous(cells % BLOCK, 1)
    shortlisted = 0
    counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, num_blocks, gather):
        listed = start + cells // BLOCK
        blocks = tl.load(block_list + listed, listed < num_blocks, config.blocks)
        first = tl.load(block_list + start) * BLOCK
        end = tl.load(block_list + tl.minimum(start + gather, num_blocks) - 1) * BLOCK + BLOCK
        logits = read(source, row, blocks * BLOCK + lanes, first, end, config)
        logits = tl.reshape(logits, gather, BLOCK)
        kept = logits >= floor
        counts += tl.sum(kept.to(tl.int32), 0)
        masses += tl.sum(tl.where(kept, tl.exp2((logits - best) * row.scale), 0.0), 0)
        if ceiling is not None:
            shortlisted = _append(row, logits, kept & (logits < ceiling), shortlisted, config)
    tl.debug_barrier()
    return shortlisted, tl.sum(counts).to(tl.float32), tl.sum(masses)


@triton.jit
def _append(
    row: Row, logits: tl.tensor, chosen: tl.tensor, length: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Adds the `chosen` logits to the shortlist, in a fixed order so that sums repeat exactly."""
    per_lane = tl.sum(chosen.to(tl.int32), 0)
    starts = length + tl.cumsum(per_lane, 0) - per_lane
    places = starts[None, :] + tl.cumsum(chosen.to(tl.int32), 0) - 1
    places = tl.reshape(tl.where(chosen, places, config.capacity), places.numel)
    shortlist = row.unit + config.shortlist_at
    tl.store(shortlist + places, tl.reshape(logits, logits.numel), places < config.capacity)
    return length + tl.sum(per_lane)
