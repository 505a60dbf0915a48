"""The recurrences in PyTorch: the rows of a chunk at once, as attention with decaying weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from forerun.kernels.recurrent.plan import KeptRows, RecurrentPlan, Updates

CHUNK_ROWS = 64
# Up to this many rows cost less than the state's own traffic, so such requests share a group.
FEW_ROWS = 16


@dataclass(frozen=True)
class _Group:
    """G neighbouring requests, padded to L rows each."""

    members: slice
    rows: Tensor  # [G, L]; a request with fewer repeats its last
    chunks: list[tuple[slice, Tensor]]  # C of the L rows, and [G, 1, 1, C, C]: who continues whom


def convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, plan: RecurrentPlan
) -> Tensor:
    tapped = _tapped(inputs, windows, plan, plan.taps(weight.shape[1]), plan.layout.requests)
    outputs = inputs.new_zeros(inputs.shape, dtype=torch.promote_types(inputs.dtype, torch.float32))
    # A tap at a time, as all of a prompt's in float32 would leave the CPU's cache.
    widened = torch.empty_like(outputs)
    for rows, tap in zip(tapped.unbind(1), weight.T.contiguous().float(), strict=True):
        outputs.addcmul_(widened.copy_(rows), tap)
    return (outputs if bias is None else outputs + bias).to(inputs.dtype)


def stage_windows(
    inputs: Tensor, windows: Tensor, plan: RecurrentPlan, kept: KeptRows
) -> Callable[[], object]:
    taps = plan.taps(windows.shape[1] + 1)[kept.last_rows, 1:]
    latest = _tapped(inputs, windows, plan, taps, torch.arange(len(taps), device=taps.device))
    return partial(windows.index_copy_, 0, plan.layout.slots.long(), latest)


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
    key_heads, inputs = keys.shape[1], (queries, keys, values, log_decays, rates)
    outputs, writes = list[Tensor](), list[Tensor]()
    for group in _groups(plan):
        state = _committed(states, plan, group.members).unflatten(1, (key_heads, -1))
        results = []
        for indices, continues in group.chunks:
            query, key, value, log_decay, rate = (
                _by_head(tensor, group.rows[:, indices], key_heads) for tensor in inputs
            )
            # The log decay to each row from the chunk's start, and the decay from each other row.
            elapsed = continues.float() @ log_decay
            decays = torch.where(continues, elapsed - elapsed.mT, -torch.inf).exp()
            write = rate * value
            if delta_rule:
                # A write corrects what the state, and the writes before it, hold for its key.
                write = torch.linalg.solve_triangular(
                    rate * decays * (key @ key.mT),
                    write - rate * elapsed.exp() * (key @ state.mT),
                    upper=False,
                    unitriangular=True,
                )
            output = elapsed.exp() * (query @ state.mT) + (decays * (query @ key.mT)) @ write
            results.append((output, write))
            if indices.stop < group.rows.shape[1]:
                _advance(state, key, write, log_decay)
        for packed, chunks in zip((outputs, writes), zip(*results, strict=True), strict=True):
            packed.append(torch.cat(chunks, 3).flatten(1, 2).transpose(1, 2).flatten(0, 1))
    places = plan.shared["places"]
    updates = Updates(keys, torch.cat(writes)[places], log_decays)
    return torch.cat(outputs)[places].to(values.dtype), updates


def stage_states(
    updates: Updates, states: Tensor, plan: RecurrentPlan, kept: KeptRows
) -> Callable[[], object]:
    key_heads = updates.keys.shape[1]
    latest = _committed(states, plan, slice(None))
    for group in _groups(plan):
        indices = torch.arange(group.rows.shape[1], device=states.device)
        is_kept = (indices < kept.counts[group.members, None])[:, None, None, :, None]
        key, write, log_decay = (
            torch.where(is_kept, _by_head(tensor, kept.rows[group.rows], key_heads), 0)
            for tensor in updates
        )
        _advance(latest[group.members].unflatten(1, (key_heads, -1)), key, write, log_decay)
    return partial(states.index_copy_, 0, plan.layout.slots.long(), latest)


def _advance(state: Tensor, key: Tensor, write: Tensor, log_decay: Tensor) -> None:
    """Applies a chain of updates [..., L, size] to `state` [..., Dv, Dk], in place."""
    remaining = log_decay.flip(-2).cumsum(-2).flip(-2)
    state *= remaining[..., :1, :].exp()
    state += (write * (remaining - log_decay).exp()).mT @ key


def _by_head(tensor: Tensor, rows: Tensor, key_heads: int) -> Tensor:
    """`rows` [G, L] of [T, heads, size?], as float32 [G, key heads, heads each, L, size or 1]."""
    gathered = tensor[rows].float()
    return gathered.view(*rows.shape, key_heads, tensor.shape[1] // key_heads, -1).movedim(1, 3)


def _committed(states: Tensor, plan: RecurrentPlan, members: slice) -> Tensor:
    """A copy of what some requests start from."""
    gathered = states.index_select(0, plan.layout.slots[members])
    is_new = plan.layout.starts[members] == 0
    return gathered.masked_fill_(is_new.view(-1, *[1] * (states.ndim - 1)), 0)


def _tapped(
    inputs: Tensor, windows: Tensor, plan: RecurrentPlan, taps: Tensor, requests: Tensor
) -> Tensor:
    """[N, width, channels], the inputs that the `taps` [N, width] of `requests` [N] stand for."""
    sources = torch.cat([inputs, _committed(windows, plan, slice(None)).flatten(0, 1)])
    window_ends = len(inputs) + (requests[:, None] + 1) * windows.shape[1]
    places = torch.where(taps < 0, window_ends + taps, taps)
    return sources.index_select(0, places.flatten()).unflatten(0, taps.shape)


def _groups(plan: RecurrentPlan) -> list[_Group]:
    """Also sets `shared["places"]` [T]: where each row lies among the groups' padded rows."""
    if "groups" not in plan.shared:
        layout = plan.layout
        groups, firsts, first, padded_rows = [], [], 0, 0
        for _, run in groupby(
            layout.row_limits, lambda rows: (max(rows, FEW_ROWS) - 1).bit_length()
        ):
            limits = list(run)
            size, length = len(limits), max(limits)
            groups.append(_group(plan, slice(first, first + size), length))
            firsts.append(padded_rows + length * torch.arange(size, device=layout.slots.device))
            first, padded_rows = first + size, padded_rows + size * length
        plan.shared.update(
            groups=groups, places=torch.cat(firsts)[layout.requests] + layout.row_indices
        )
    return plan.shared["groups"]


def _group(plan: RecurrentPlan, members: slice, length: int) -> _Group:
    layout, tree = plan.layout, plan.layout.tree
    indices = torch.arange(length, device=layout.slots.device)
    rows = torch.minimum(
        layout.offsets[:-1][members, None] + indices, layout.last_rows[members, None]
    )
    # A state can only be carried along a chain, so the first chunk has room for a whole tree.
    tree_width = 0 if tree is None else min(tree.ancestors.shape[1], length)
    step, chunks = max(CHUNK_ROWS, tree_width), []
    for start in range(0, length, step):
        chunk = indices[start : start + step]
        continues = (chunk[:, None] >= chunk).repeat(len(rows), 1, 1)
        if tree is not None and not start:
            nodes = rows[:, :tree_width]
            related = tree.ancestors[nodes, :tree_width] | ~plan.in_tree[nodes, None]
            continues[:, :tree_width, :tree_width] &= related
        chunks.append((slice(start, start + step), continues[:, None, None]))
    return _Group(members, rows, chunks)
