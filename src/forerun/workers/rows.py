"""The target's rows that a drafter has yet to see, packed for its first pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.host import AttentionMetadata, Phase, RowLayout, SpecMetadata, WorkerOutput
from forerun.host.plan import offsets_of
from forerun.host.step import MAX_BACKLOG
from forerun.workers.step import Accepted, commit


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Rows of the committed sequences, up to the one before each request's newest token.

    Attributes:
        layout: A row's cell is also its position.
        hidden: [T, features], the target's state at each row.
        next_tokens: [T], the token after each row: from the prompt, or emitted.
    """

    layout: RowLayout
    hidden: Tensor
    next_tokens: Tensor


def kept_rows(
    hidden_states: Tensor, accepted: Accepted, step: SpecMetadata, window: Tensor | None = None
) -> KeptRows:
    """Packs each request's backlog, and then its chunk or its accepted path.

    Args:
        hidden_states: [rows of the target's pass, features].
        window: [slots, W, features], the states of the W positions before those, to go in front.
    """
    target, slots = step.layout, step.slots
    window_size = 0 if window is None else window.shape[1]
    longest_path = step.requests.needs.max_depth + 1
    new_limits = [
        min(work.num_rows, longest_path) if work.phase == Phase.DECODE else work.num_rows
        for work in step.work
    ]
    old_limits = [window_size + work.backlog for work in step.work]
    own_cells = target.starts - step.requests.shared_cells[slots]
    old_rows = torch.minimum(step.backlogs + window_size, own_cells)
    layout = RowLayout(
        slots,
        offsets_of(old_rows + accepted.kept_rows),
        target.starts - old_rows,
        row_limits=tuple(map(sum, zip(old_limits, new_limits, strict=True))),
        num_rows=sum(old_limits) + min(sum(new_limits), target.num_rows),
    )

    owners = layout.requests
    indices = layout.row_indices - old_rows[owners]  # negative for a row of an earlier step
    sources = indices.clamp(min=0)
    if target.tree is not None:
        path = accepted.verified.path
        on_path = path[owners, sources.clamp(max=path.shape[1] - 1)]
        sources = torch.where(step.phases[owners] == Phase.DECODE, on_path, sources)
    hidden = hidden_states[target.offsets[owners] + sources]
    if any(old_limits):
        earlier = [] if window is None else [window[slots]]
        if longest_backlog := max(old_limits) - window_size:
            earlier.append(_backlog(hidden_states, step)[slots, :longest_backlog])
        places = window_size + step.backlogs[owners] + indices.clamp(max=-1)
        hidden = torch.where(indices[:, None] < 0, torch.cat(earlier, 1)[owners, places], hidden)
    return KeptRows(layout, hidden, step.requests.tokens[slots[owners], layout.cells + 1])


def defer(
    hidden_states: Tensor, accepted: Accepted, attn_metadata: AttentionMetadata, step: SpecMetadata
) -> WorkerOutput:
    """Ends a step that `defers`: keeps its one row per request for a later `kept_rows`."""
    _backlog(hidden_states, step)[step.slots, step.backlogs] = hidden_states
    return commit(accepted, None, attn_metadata, step)


def newest_tokens(accepted: Accepted, step: SpecMetadata, count: int) -> Tensor:
    """[B, count], each request's last tokens, with -1 before the start of a short one."""
    places = accepted.ends[:, None] + torch.arange(1 - count, 1, device=step.slots.device)
    return step.history[step.slots[:, None], places.clamp(min=0)].masked_fill(places < 0, -1)


def _backlog(hidden_states: Tensor, step: SpecMetadata) -> Tensor:
    shape = (MAX_BACKLOG, hidden_states.shape[1])
    return step.requests.buffer("backlog", shape, hidden_states.dtype)
