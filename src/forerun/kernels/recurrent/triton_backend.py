"""The recurrences in Triton: a program keeps a slice of one head's state in registers.

It walks its request's rows in order. At a fork, it loads the committed state again and replays the
row's ancestors, which costs one rank-one update each. The commit replays the accepted path alike.
A prompt is a long chain, which `chunks` scans. The commit then only copies its last state.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided
from forerun.kernels.recurrent.chunks import scan_chunks
from forerun.kernels.recurrent.plan import KeptRows, RecurrentPlan, Updates

_CHANNELS = tl.constexpr(512)
# One warp holds this much of a state, and so sums over a key with no barrier.
_STATE_TILE = 1024


def convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, plan: RecurrentPlan
) -> Tensor:
    outputs = inputs.new_empty(inputs.shape)
    _bind_windows(convolve_kernel, len(inputs), inputs, windows, plan)(
        **strided(weight=weight, bias=bias), row_requests=plan.layout.requests, outputs=outputs
    )
    return outputs


def stage_windows(
    inputs: Tensor, windows: Tensor, plan: RecurrentPlan, kept: KeptRows
) -> Callable[[], object]:
    commit = _bind_windows(commit_windows_kernel, len(kept.counts), inputs, windows, plan)
    return partial(commit, last_rows=kept.last_rows)


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    states: Tensor,
    plan: RecurrentPlan,
    delta_rule: bool,
) -> tuple[Tensor, Updates]:
    # Padding rows belong to no program.
    outputs = values.new_zeros(values.shape)
    # These live until the commit, and a view would keep a whole projection alive with them.
    writes = torch.empty_like(outputs, dtype=torch.float32)
    updates = Updates(keys.contiguous(), writes, log_decays.contiguous())
    forks = depths = branches = None
    if plan.layout.tree is not None:
        forks, depths, branches = plan.forks, plan.depths, plan.branches.contiguous()
    walked = _requests(plan)
    if plan.max_long_chains:
        walked, chains, _ = _long_chains(plan)
        max_rows = plan.layout.max_seqlen_q
        plan.shared["ends", states.data_ptr()] = scan_chunks(
            queries, values, rates, states, chains, max_rows, updates, outputs, delta_rule
        )
    _bind_states(scan_kernel, updates, states, plan)(
        requests=walked,
        **strided(queries=queries, values=values, rates=rates),
        outputs=outputs,
        forks=forks,
        depths=depths,
        branches=branches,
        tree_width=0 if branches is None else branches.shape[1],
        DELTA_RULE=delta_rule,
    )
    return outputs, updates


def stage_states(
    updates: Updates, states: Tensor, plan: RecurrentPlan, kept: KeptRows
) -> Callable[[], object]:
    commit = _bind_states(commit_states_kernel, updates, states, plan)
    return partial(
        commit,
        requests=_requests(plan),
        kept_rows=kept.rows,
        kept_counts=kept.counts,
        ends=plan.shared.get(("ends", states.data_ptr())),
        end_indices=_long_chains(plan)[2] if plan.max_long_chains else None,
    )


def _bind_windows(
    kernel: triton.JITFunction, rows: int, inputs: Tensor, windows: Tensor, plan: RecurrentPlan
) -> Callable[..., object]:
    """A kernel over windows, with its grid and the arguments that both such kernels take."""
    channels, width = inputs.shape[1], windows.shape[1] + 1
    return partial(
        kernel[rows, triton.cdiv(channels, _CHANNELS.value)],
        **strided(inputs=inputs),
        windows=windows,
        requests=_requests(plan),
        taps=plan.taps(width),
        channels=channels,
        WIDTH=width,
    )


def _bind_states(
    kernel: triton.JITFunction, updates: Updates, states: Tensor, plan: RecurrentPlan
) -> Callable[..., object]:
    """A kernel over states, likewise."""
    _, heads, value_size, key_size = states.shape
    key_block = triton.next_power_of_2(key_size)
    value_block = min(triton.next_power_of_2(value_size), triton.cdiv(_STATE_TILE, key_block))
    return partial(
        kernel[len(plan.layout.row_limits), heads, triton.cdiv(value_size, value_block)],
        states=states,
        updates=tuple(updates),
        HEADS_PER_KEY=heads // updates.keys.shape[1],
        VALUE_SIZE=value_size,
        KEY_SIZE=key_size,
        VALUE_BLOCK=value_block,
        KEY_BLOCK=key_block,
        num_warps=1,
    )


def _requests(plan: RecurrentPlan) -> Tensor:
    """[B, 4]: each request's slot, first position, first row and number of rows."""
    if "requests" not in plan.shared:
        layout = plan.layout
        columns = (layout.slots, layout.starts, layout.offsets[:-1], layout.row_counts)
        plan.shared["requests"] = torch.stack(columns, dim=1).long()
    return plan.shared["requests"]


def _long_chains(plan: RecurrentPlan) -> tuple[Tensor, Tensor, Tensor]:
    """Divides the rows of `_requests` between the two scans.

    Returns:
        [B, 4], in which long chains have no rows; [N, 4], the long chains, and then requests with
        no rows; and [B], each request's index among the long chains, or -1.
    """
    if "long chains" not in plan.shared:
        is_long = plan.is_long_chain
        walked, chains = _requests(plan).clone(), _requests(plan).clone()
        walked[:, 3] *= ~is_long
        chains[:, 3] *= is_long
        order = is_long.byte().argsort(descending=True, stable=True)[: plan.max_long_chains]
        indices = torch.where(is_long, is_long.cumsum(0) - 1, -1)
        plan.shared["long chains"] = walked, chains[order], indices
    return plan.shared["long chains"]


@triton.jit
def _request(requests: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its slot, whether that holds its past, its first row and its number of rows."""
    entry = requests + 4 * index
    return tl.load(entry), tl.load(entry + 1) > 0, tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _tapped(
    tap: tl.tensor,
    inputs: tl.tensor,
    inputs_strides: tl.tuple,
    window_end: tl.tensor,
    has_past: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    row = inputs + tap * inputs_strides[0] + columns * inputs_strides[1]
    current = tl.load(row, columns < tl.where(tap >= 0, channels, 0), 0)
    is_stored = columns < tl.where(has_past & (tap < 0), channels, 0)
    return tl.where(tap < 0, tl.load(window_end + tap * channels + columns, is_stored, 0), current)


@triton.jit
def convolve_kernel(
    inputs: tl.tensor,
    inputs_strides: tl.tuple,
    windows: tl.tensor,
    requests: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    row_requests: tl.tensor,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    bias: tl.tensor | None,
    bias_strides: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    inside = columns < channels
    slot, has_past, _, _ = _request(requests, tl.load(row_requests + row))
    window_end = windows + (slot + 1) * (WIDTH - 1) * channels
    total = tl.zeros([_CHANNELS], tl.float32)
    for index in tl.static_range(WIDTH):
        tap = tl.load(taps + row * WIDTH + index)
        tapped = _tapped(tap, inputs, inputs_strides, window_end, has_past, columns, channels)
        factor = tl.load(weight + columns * weight_strides[0] + index * weight_strides[1], inside)
        total += tapped.to(tl.float32) * factor.to(tl.float32)
    if bias is not None:
        total += tl.load(bias + columns * bias_strides, inside).to(tl.float32)
    tl.store(outputs + row * channels + columns, total, inside)


@triton.jit
def commit_windows_kernel(
    inputs: tl.tensor,
    inputs_strides: tl.tuple,
    windows: tl.tensor,
    requests: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    last_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    slot, has_past, _, _ = _request(requests, tl.program_id(0))
    window_end = windows + (slot + 1) * (WIDTH - 1) * channels
    row = tl.load(last_rows + tl.program_id(0))
    # Entries only move towards the front, so going in order reads each before it is replaced.
    for index in tl.static_range(1, WIDTH):
        tap = tl.load(taps + row * WIDTH + index)
        tapped = _tapped(tap, inputs, inputs_strides, window_end, has_past, columns, channels)
        tl.debug_barrier()
        tl.store(window_end + (index - WIDTH) * channels + columns, tapped, columns < channels)


@triton.jit
def _tile(
    states: tl.tensor,
    slot: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's slice of a slot's state: its addresses, value indices and key indices."""
    value_ids = (tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[:, None]
    key_ids = tl.arange(0, KEY_BLOCK)[None, :]
    head = slot * tl.num_programs(1) + tl.program_id(1)
    return states + (head * VALUE_SIZE + value_ids) * KEY_SIZE + key_ids, value_ids, key_ids


@triton.jit
def _at(tensor: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor + row * strides[0] + head * strides[1]


@triton.jit
def _item(row: tl.tensor) -> tl.tensor:
    """Where this program's head of a row lies among [T, heads]."""
    return row * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _decay_and_key(
    updates: tl.tuple,
    row: tl.tensor,
    key_ids: tl.tensor,
    HEADS_PER_KEY: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    keys, _, log_decays = updates
    key = tl.load(keys + _item(row) // HEADS_PER_KEY * KEY_SIZE + key_ids, key_ids < KEY_SIZE, 0)
    return tl.exp(tl.load(log_decays + _item(row)).to(tl.float32)), key.to(tl.float32)


@triton.jit
def _replay(
    state: tl.tensor,
    updates: tl.tuple,
    row: tl.tensor,
    value_ids: tl.tensor,
    key_ids: tl.tensor,
    HEADS_PER_KEY: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> tl.tensor:
    decay, key = _decay_and_key(updates, row, key_ids, HEADS_PER_KEY, KEY_SIZE)
    write = updates[1] + _item(row) * VALUE_SIZE + value_ids
    return state * decay + tl.load(write, value_ids < VALUE_SIZE, 0) * key


@triton.jit(do_not_specialize=("tree_width",))
def scan_kernel(
    states: tl.tensor,
    requests: tl.tensor,
    updates: tl.tuple,
    queries: tl.tensor,
    queries_strides: tl.tuple,
    values: tl.tensor,
    values_strides: tl.tuple,
    rates: tl.tensor,
    rates_strides: tl.tuple,
    outputs: tl.tensor,
    forks: tl.tensor | None,
    depths: tl.tensor | None,
    branches: tl.tensor | None,
    tree_width: tl.tensor,
    DELTA_RULE: tl.constexpr,
    HEADS_PER_KEY: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    slot, has_past, first_row, num_rows = _request(requests, tl.program_id(0))
    tile, value_ids, key_ids = _tile(states, slot, VALUE_SIZE, KEY_SIZE, VALUE_BLOCK, KEY_BLOCK)
    is_value, is_key = value_ids < VALUE_SIZE, key_ids < KEY_SIZE
    is_stored = is_key & (value_ids < tl.where(has_past, VALUE_SIZE, 0))
    state = tl.load(tile, is_stored, 0)
    for index in range(num_rows):
        row = first_row + index
        if forks is not None:  # noqa: SIM102, as only the outer test is made at compile time
            if tl.load(forks + row):
                # The ancestors' writes may have been stored by other threads.
                tl.debug_barrier()
                state = tl.load(tile, is_stored, 0)
                for depth in range(tl.load(depths + row)):
                    node = tl.load(branches + row * tree_width + depth)
                    state = _replay(
                        state,
                        updates,
                        first_row + tl.minimum(node, index),
                        value_ids,
                        key_ids,
                        HEADS_PER_KEY,
                        VALUE_SIZE,
                        KEY_SIZE,
                    )

        decay, key = _decay_and_key(updates, row, key_ids, HEADS_PER_KEY, KEY_SIZE)
        query = _at(queries, queries_strides, row, head // HEADS_PER_KEY)
        query = tl.load(query + key_ids * queries_strides[2], is_key, 0).to(tl.float32)
        value = _at(values, values_strides, row, head) + value_ids * values_strides[2]
        write = tl.load(value, is_value, 0).to(tl.float32)
        state *= decay
        if DELTA_RULE:
            write -= tl.sum(state * key, axis=1, keep_dims=True)
        write *= tl.load(_at(rates, rates_strides, row, head)).to(tl.float32)
        state += write * key
        output = tl.sum(state * query, axis=1, keep_dims=True)
        places = _item(row) * VALUE_SIZE + value_ids
        tl.store(updates[1] + places, write, is_value)
        tl.store(outputs + places, output, is_value)


@triton.jit
def commit_states_kernel(
    states: tl.tensor,
    requests: tl.tensor,
    updates: tl.tuple,
    kept_rows: tl.tensor,
    kept_counts: tl.tensor,
    ends: tl.tensor | None,
    end_indices: tl.tensor | None,
    HEADS_PER_KEY: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    slot, has_past, first_row, num_rows = _request(requests, tl.program_id(0))
    tile, value_ids, key_ids = _tile(states, slot, VALUE_SIZE, KEY_SIZE, VALUE_BLOCK, KEY_BLOCK)
    inside = (value_ids < VALUE_SIZE) & (key_ids < KEY_SIZE)
    state = tl.load(tile, inside & (value_ids < tl.where(has_past, VALUE_SIZE, 0)), 0)
    replayed = tl.load(kept_counts + tl.program_id(0))
    if ends is not None:
        end_index = tl.load(end_indices + tl.program_id(0))
        if (end_index >= 0) & (replayed == num_rows):
            end, _, _ = _tile(ends, end_index, VALUE_SIZE, KEY_SIZE, VALUE_BLOCK, KEY_BLOCK)
            state = tl.load(end, inside, 0)
            replayed -= num_rows
    for index in range(replayed):
        row = tl.load(kept_rows + first_row + index)
        state = _replay(
            state, updates, row, value_ids, key_ids, HEADS_PER_KEY, VALUE_SIZE, KEY_SIZE
        )
    tl.store(tile, state, inside)
