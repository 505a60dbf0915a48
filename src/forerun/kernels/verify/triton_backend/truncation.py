"""The exact top-k, top-p and min-p cut-off of a summarised row, with no sort.

The summary bounds the cut-off from below. A sweep of the blocks that reach the bound takes a
cumulative histogram, whose edges are called pivots, and so narrows the range to one bin. When few
enough logits are left in it, they are shortlisted, and bisection in registers finishes. That takes
one histogram on a peaked row, and a few on a heavy-tailed or flat one.

In a sweep each thread keeps to one lane of every block, so threads meet only at its two ends.

The search runs over keys: integers in the order of the floats that a row can hold.
"""

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import Source
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.rows import Row, load_masses, read


@triton.jit
def to_key(value: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    key = (bits ^ (bits >> 31 & 0x7FFFFFFF)) >> shift
    # Sums and differences of keys must not overflow.
    return key.to(tl.int32 if shift > 0 else tl.int64)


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
    total: tl.tensor,
    best: tl.tensor,
    needs_total: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest logit that stays in and, if `needs_total`, the weight of all that do."""
    # A 16-bit logit leaves float32's low bits clear, and the search need not resolve them.
    edited: tl.constexpr = source.biases is not None or source.counts is not None
    mantissa: tl.constexpr = source.logits.dtype.element_ty.fp_mantissa_width
    shift: tl.constexpr = 0 if edited or mantissa > 23 else 23 - mantissa

    cut, total = _top_k_then_top_p(source, row, tops, total, best, shift, config)
    min_p_cut = best + tl.log2(row.request.min_p) / row.scale
    if min_p_cut > cut:
        cut = min_p_cut
        if needs_total:
            total = measure(source, row, tops, best, cut, config)[1]
    return cut, total


@triton.jit
def _top_k_then_top_p(
    source: Source,
    row: Row,
    tops: tl.tensor,
    total: tl.tensor,
    best: tl.tensor,
    shift: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top_k, top_p = row.request.top_k, row.request.top_p
    highest = to_key(best, shift)
    # Below 2**-150, a weight is zero.
    cut = _key_of_weight(-150.0, best, row, shift)
    shortlisted = 0
    shortlist_has_all = False

    has_top_k = (top_k > 0) & (top_k < source.size)
    for stage in range(tl.where(has_top_k, 0, 1), tl.where(top_p < 1, 2, 1)):
        by_mass = stage == 1
        goal = tl.where(by_mass, top_p * total, top_k.to(tl.float32))
        # The answer is the highest key in low..high at which the amount reaches the goal.
        low, high = cut, highest
        count_above, mass_above = 0, 0.0
        found = shortlist_has_all
        if not found:
            # Tokens under this weight can't add up to the mass that top-p drops.
            slight = tl.minimum(tl.log2(tl.maximum(total - goal, 0.0) / source.size), 0.0)
            low = tl.where(by_mass, tl.maximum(low, _key_of_weight(slight, best, row, shift)), low)
            low = _bound_from_summary(
                source, row, tops, best, by_mass, goal, low, high, shift, config
            )
            # Each lane's count of logits from `low` up, and of those above `high`.
            from_low, above = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
            count, listed, sweeps = 0, 0, 0
            while (sweeps == 0) | (~found & (low < high)):
                listed = _list_blocks(row, tops >= to_floor(low, shift), config)
                pivots = _pivots(low, high, sweeps, shift, config)
                lanes, sums = _histogram(source, row, listed, best, to_floor(pivots, shift), config)
                counts = tl.sum(lanes, 1)
                reached = (tl.where(by_mass, sums, counts) >= goal) | (pivots == low)
                # Amounts fall as pivots rise, so the bin's edges hold the least of those that
                # reach the goal, and the most of those that don't.
                low = tl.max(tl.where(reached, pivots, low))
                high = tl.min(tl.where(reached, high, pivots - 1))
                total = tl.min(tl.where(reached, sums, float("inf")))
                count = tl.min(tl.where(reached, counts, source.size))
                from_low = tl.min(tl.where(reached[:, None], lanes, source.size), 0)
                mass_above = tl.max(tl.where(reached, mass_above, sums))
                count_above = tl.max(tl.where(reached, count_above, counts))
                above = tl.max(tl.where(reached[:, None], above[None, :], lanes), 0)
                found = count - count_above <= config.capacity
                sweeps += 1
            if found:
                # With all that top-k keeps on the shortlist, top-p needs no sweep of its own.
                shortlist_has_all = count <= config.capacity
                ceiling = to_floor(high + 1, shift)
                if shortlist_has_all:
                    ceiling, count_above, mass_above = float("inf"), 0, 0.0
                lengths = from_low - tl.where(shortlist_has_all, 0, above)
                _shortlist(source, row, listed, to_floor(low, shift), ceiling, lengths, config)
                shortlisted = count - count_above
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
    source: Source,
    row: Row,
    tops: tl.tensor,
    best: tl.tensor,
    by_mass: tl.tensor,
    goal: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    shift: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """A high key at which the summary alone shows that the goal is reached, or else `low`."""
    masses = load_masses(source, row, tops, best, config)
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
def _pivots(
    low: tl.tensor, high: tl.tensor, sweeps: tl.tensor, shift: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """[config.pivots] keys in low..high. The first is `low`, and no other is unless `high` is."""
    steps = tl.arange(0, config.pivots)
    # Keys crowd around zero, so dividing by value is quicker. Dividing by key is sure to end.
    fractions = steps.to(tl.float32) * (1 / config.pivots)
    values = (1 - fractions) * to_floor(low, shift) + fractions * to_floor(high, shift)
    by_key = low + (high - low) * steps // config.pivots
    pivots = tl.where((sweeps < 6) & (steps > 0), to_key(values, shift), by_key)
    return tl.minimum(tl.maximum(pivots, low + steps), high)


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
def measure(
    source: Source,
    row: Row,
    tops: tl.tensor,
    best: tl.tensor,
    floor: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The count and the weight of the logits from `floor` up."""
    listed = _list_blocks(row, tops >= floor, config)
    lanes, sums = _histogram(source, row, listed, best, tl.zeros([1], tl.float32) + floor, config)
    return tl.sum(tl.sum(lanes, 1)), tl.sum(sums)


@triton.jit
def _list_blocks(row: Row, chosen: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Makes the `chosen` blocks those that sweeps read, and returns their number."""
    block_list = (row.unit + config.block_list_at).to(tl.pointer_type(tl.int32))
    places = tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.debug_barrier()
    tl.store(block_list + places, tl.arange(0, config.padded_blocks), chosen)
    tl.debug_barrier()
    return tl.sum(chosen.to(tl.int32))


@triton.jit
def _read_listed(
    source: Source, row: Row, start: tl.tensor, listed: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """[config.gather, BLOCK]: the logits of the listed blocks from `start` on, then -inf."""
    gather: tl.constexpr = config.gather
    block_list = (row.unit + config.block_list_at).to(tl.pointer_type(tl.int32))
    indices = tl.arange(0, gather * BLOCK)
    # Hiding that lanes are adjacent gives each thread one lane.
    lanes = tl.max_contiguous(indices % BLOCK, 1)
    entries = start + indices // BLOCK
    blocks = tl.load(block_list + entries, entries < listed, config.blocks)
    first = tl.load(block_list + start) * BLOCK
    end = tl.load(block_list + tl.minimum(start + gather, listed) - 1) * BLOCK + BLOCK
    return tl.reshape(read(source, row, blocks * BLOCK + lanes, first, end, config), gather, BLOCK)


@triton.jit
def _histogram(
    source: Source,
    row: Row,
    listed: tl.tensor,
    best: tl.tensor,
    floors: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From each of P `floors` up: each lane's count of logits, [P, BLOCK], and the weight, [P]."""
    counts = tl.zeros([floors.shape[0], BLOCK], tl.int32)
    masses = tl.zeros([floors.shape[0], BLOCK], tl.float32)
    for start in range(0, listed, config.gather):
        logits = _read_listed(source, row, start, listed, config)
        weights = tl.exp2((logits - best) * row.scale)
        kept = tl.where(logits[None, :, :] >= floors[:, None, None], 1.0, 0.0)
        counts += tl.sum(kept, 1).to(tl.int32)
        masses += tl.sum(kept * weights[None, :, :], 1)
    return counts, tl.sum(masses, 1)


@triton.jit
def _shortlist(
    source: Source,
    row: Row,
    listed: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    lengths: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes the logits in `floor:ceiling`, of which each lane has `lengths`, to the shortlist.

    Their order is fixed, so that sums repeat exactly.
    """
    shortlist = row.unit + config.shortlist_at
    ends = tl.cumsum(lengths, 0) - lengths
    for start in range(0, listed, config.gather):
        logits = _read_listed(source, row, start, listed, config)
        chosen = ((logits >= floor) & (logits < ceiling)).to(tl.int32)
        places = tl.where(chosen != 0, ends[None, :] + tl.cumsum(chosen, 0) - 1, config.capacity)
        places = tl.reshape(places, places.numel)
        tl.store(shortlist + places, tl.reshape(logits, logits.numel), places < config.capacity)
        ends += tl.sum(chosen, 0)
    tl.debug_barrier()
