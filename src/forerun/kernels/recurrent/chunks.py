"""The scan of a long chain in Triton: a chunk of rows at once, as matrix products.

What the rows of a chunk do to one another doesn't depend on the state, so one kernel works it out
for all chunks in parallel. The other then carries the state from chunk to chunk.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided
from forerun.kernels.recurrent.plan import Updates

_LEVELS = tl.constexpr(5)
_ROWS = tl.constexpr(2**_LEVELS.value)
_VALUE_BLOCK = tl.constexpr(64)
_KEY_BLOCK = tl.constexpr(32)
_NUM_WARPS = 8


def scan_chunks(
    queries: Tensor,
    values: Tensor,
    rates: Tensor,
    states: Tensor,
    chains: Tensor,
    max_rows: int,
    updates: Updates,
    outputs: Tensor,
    delta_rule: bool,
) -> Tensor:
    """Fills in the `outputs` and the `updates.writes` of some requests' rows.

    Args:
        chains: [N, 4], each one's slot, first position, first row and number of rows.
        max_rows: An upper bound on the last.

    Returns:
        [N, heads, Dv, Dk], the state after each one's last row.
    """
    _, heads, value_size, key_size = states.shape
    ends = states.new_empty(len(chains), *states.shape[1:])
    shape = (len(values), heads, _ROWS.value)
    shared = {
        "chains": chains,
        "updates": tuple(updates),
        **strided(queries=queries, rates=rates),
        "scores": states.new_empty(shape),
        "inverses": states.new_empty(shape) if delta_rule else None,
        "HEADS_PER_KEY": heads // queries.shape[1],
        "KEY_SIZE": key_size,
    }
    relate_rows_kernel[triton.cdiv(max_rows, _ROWS.value), heads, len(chains)](**shared)
    scan_chunks_kernel[triton.cdiv(value_size, _VALUE_BLOCK.value), heads, len(chains)](
        **shared,
        **strided(values=values),
        states=states,
        ends=ends,
        outputs=outputs,
        VALUE_SIZE=value_size,
        num_warps=_NUM_WARPS,
    )
    return ends


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """On tensor cores, in three passes, so that a prompt's state is as exact as a decoded one."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _chunk(chains: tl.tensor, first: tl.tensor, log_decays: tl.tensor) -> tuple[tl.tensor, ...]:
    """A chunk's rows, which are real, their places among [T, heads], and the log decay to each."""
    entry = chains + 4 * tl.program_id(2)
    indices = first + tl.arange(0, _ROWS)
    rows, is_row = tl.load(entry + 2) + indices, indices < tl.load(entry + 3)
    items = rows * tl.num_programs(1) + tl.program_id(1)
    elapsed = tl.cumsum(tl.load(log_decays + items, is_row, 0).to(tl.float32), 0)
    return rows[:, None], is_row[:, None], items[:, None], elapsed[:, None]


@triton.jit
def _load(
    tensor: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    places = rows * strides[0] + head * strides[1] + columns * strides[2]
    return tl.load(tensor + places, mask, 0).to(tl.float32)


@triton.jit
def _keys(
    updates: tl.tuple,
    items: tl.tensor,
    key_ids: tl.tensor,
    is_row: tl.tensor,
    HEADS_PER_KEY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> tl.tensor:
    places = items // HEADS_PER_KEY * KEY_SIZE + key_ids
    return tl.load(updates[0] + places, is_row & (key_ids < KEY_SIZE), 0).to(tl.float32)


@triton.jit
def relate_rows_kernel(
    chains: tl.tensor,
    updates: tl.tuple,
    queries: tl.tensor,
    queries_strides: tl.tuple,
    rates: tl.tensor,
    rates_strides: tl.tuple,
    scores: tl.tensor,
    inverses: tl.tensor | None,
    HEADS_PER_KEY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> None:
    """`scores` weigh a chunk's writes in its outputs. `inverses` solve the delta rule for them."""
    first, head = tl.program_id(0) * _ROWS, tl.program_id(1)
    if first < tl.load(chains + 4 * tl.program_id(2) + 3):
        rows, is_row, items, elapsed = _chunk(chains, first, updates[2])
        reads = tl.zeros([_ROWS, _ROWS], tl.float32)
        overlaps = tl.zeros([_ROWS, _ROWS], tl.float32)
        for start in range(0, KEY_SIZE, _KEY_BLOCK):
            key_ids = start + tl.arange(0, _KEY_BLOCK)
            is_key = is_row & (key_ids < KEY_SIZE)
            key = _keys(updates, items, key_ids, is_row, HEADS_PER_KEY, KEY_SIZE)
            query = _load(queries, queries_strides, rows, head // HEADS_PER_KEY, key_ids, is_key)
            reads += _dot(query, tl.trans(key))
            if inverses is not None:
                overlaps += _dot(key, tl.trans(key))

        later, earlier = tl.arange(0, _ROWS)[:, None], tl.arange(0, _ROWS)[None, :]
        decays = tl.exp(tl.where(later >= earlier, elapsed - tl.trans(elapsed), -float("inf")))
        tl.store(scores + items * _ROWS + earlier, decays * reads, is_row)
        if inverses is not None:
            rate = tl.load(rates + rows * rates_strides[0] + head * rates_strides[1], is_row, 0)
            overlaps *= rate.to(tl.float32) * decays
            # Of 1 plus the overlaps below the diagonal. Each level joins pairs of inverted blocks.
            inverse = tl.where(later == earlier, 1.0, 0.0)
            for level in range(_LEVELS):
                corners = tl.where((later ^ earlier) >> level == 1, overlaps, 0)
                inverse -= _dot(_dot(inverse, corners), inverse)
            tl.store(inverses + items * _ROWS + earlier, inverse, is_row)


@triton.jit
def scan_chunks_kernel(
    chains: tl.tensor,
    updates: tl.tuple,
    queries: tl.tensor,
    queries_strides: tl.tuple,
    rates: tl.tensor,
    rates_strides: tl.tuple,
    scores: tl.tensor,
    inverses: tl.tensor | None,
    values: tl.tensor,
    values_strides: tl.tuple,
    states: tl.tensor,
    ends: tl.tensor,
    outputs: tl.tensor,
    HEADS_PER_KEY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """A program's slice of the state stays in `ends`, as it would crowd the products' registers."""
    head, chain = tl.program_id(1), tl.program_id(2).to(tl.int64)
    entry, state_size = chains + 4 * chain, tl.num_programs(1) * VALUE_SIZE * KEY_SIZE
    value_ids = tl.program_id(0) * _VALUE_BLOCK + tl.arange(0, _VALUE_BLOCK)[None, :]
    nodes, block = tl.arange(0, _ROWS), tl.arange(0, _KEY_BLOCK)
    # A block of keys, transposed: [keys, values].
    tile = (head * VALUE_SIZE + value_ids) * KEY_SIZE + block[:, None]
    source, end = states + tl.load(entry) * state_size, ends + chain * state_size
    for first in range(0, tl.load(entry + 3), _ROWS):
        rows, is_row, items, elapsed = _chunk(chains, first, updates[2])
        stored_keys = tl.where(tl.load(entry + 1) + first > 0, KEY_SIZE, 0)
        output = tl.zeros([_ROWS, _VALUE_BLOCK], tl.float32)
        held = tl.zeros([_ROWS, _VALUE_BLOCK], tl.float32)
        for start in range(0, KEY_SIZE, _KEY_BLOCK):
            key_ids = start + block
            is_stored = (key_ids[:, None] < stored_keys) & (value_ids < VALUE_SIZE)
            state = tl.load(source + start + tile, is_stored, 0)
            is_key = is_row & (key_ids < KEY_SIZE)
            query = _load(queries, queries_strides, rows, head // HEADS_PER_KEY, key_ids, is_key)
            output += _dot(query, state)
            if inverses is not None:
                held += _dot(_keys(updates, items, key_ids, is_row, HEADS_PER_KEY, KEY_SIZE), state)

        is_value, pairs = is_row & (value_ids < VALUE_SIZE), items * _ROWS + nodes
        rate = tl.load(rates + rows * rates_strides[0] + head * rates_strides[1], is_row, 0)
        value = _load(values, values_strides, rows, head, value_ids, is_value)
        write = rate.to(tl.float32) * (value - tl.exp(elapsed) * held)
        if inverses is not None:
            write = _dot(tl.load(inverses + pairs, is_row, 0), write)
        output = tl.exp(elapsed) * output + _dot(tl.load(scores + pairs, is_row, 0), write)
        tl.store(updates[1] + items * VALUE_SIZE + value_ids, write, is_value)
        tl.store(outputs + items * VALUE_SIZE + value_ids, output, is_value)

        total = tl.sum(tl.where(nodes[:, None] == _ROWS - 1, elapsed, 0))
        write *= tl.exp(total - elapsed)
        for start in range(0, KEY_SIZE, _KEY_BLOCK):
            key_ids = start + block
            inside = (key_ids[:, None] < KEY_SIZE) & (value_ids < VALUE_SIZE)
            state = tl.load(source + start + tile, inside & (key_ids[:, None] < stored_keys), 0)
            key = _keys(updates, items, key_ids, is_row, HEADS_PER_KEY, KEY_SIZE)
            state = state * tl.exp(total) + _dot(tl.trans(key), write)
            # Several threads may hold one value, and another may read it next.
            tl.debug_barrier()
            tl.store(end + start + tile, state, inside)
        tl.debug_barrier()
        source = end
