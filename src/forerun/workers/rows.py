"""The target's rows that a drafter has yet to see, packed for its first pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.host import AttentionMetadata, Phase, RowLayout, SpecMetadata, WorkerOutput
from forerun.host.step import MAX_BACKLOG
from forerun.kernels.step import pack_kept_rows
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
    target, table, slots = step.layout, step.requests, step.slots
    window_size = 0 if window is None else window.shape[1]
    longest_path = table.needs.max_depth + 1
    new_limits = [
        min(work.num_rows, longest_path) if work.phase == Phase.DECODE else work.num_rows
        for work in step.work
    ]
    old_limits = [window_size + work.backlog for work in step.work]
    layout, sources, places, next_tokens = pack_kept_rows(
        target,
        step.phases,
        step.backlogs,
        accepted.kept_rows,
        accepted.verified.path,
        table.tokens,
        table.shared_cells,
        window_size,
        row_limits=tuple(map(sum, zip(old_limits, new_limits, strict=True))),
        num_rows=sum(old_limits) + min(sum(new_limits), target.num_rows),
    )
    hidden = hidden_states[sources]
    if any(old_limits):
        earlier = [] if window is None else [window[slots]]
        if longest_backlog := max(old_limits) - window_size:
            earlier.append(_backlog(hidden_states, step)[slots, :longest_backlog])
        hidden = hidden.where(places[:, None] < 0, torch.cat(earlier, 1)[layout.requests, places])
    return KeptRows(layout, hidden, next_tokens)


def defer(
    hidden_states: Tensor, accepted: Accepted, attn_metadata: AttentionMetadata, step: SpecMetadata
) -> WorkerOutput:
    """Ends a step that `defers`: keeps its one row per request for a later `kept_rows`."""
    _backlog(hidden_states, step)[step.slots, step.backlogs] = hidden_states
    return commit(accepted, None, attn_metadata, step)


def _backlog(hidden_states: Tensor, step: SpecMetadata) -> Tensor:
    shape = (MAX_BACKLOG, hidden_states.shape[1])
    return step.requests.buffer("backlog", shape, hidden_states.dtype)
