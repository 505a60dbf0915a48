"""One step: what the host schedules, what the worker is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host.drafts import Drafts
from forerun.host.requests import RequestTable
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.tree import tree_ancestors

MAX_BACKLOG = 32


class Phase(IntEnum):
    PADDING = 0
    """Fills a batch. It uses the padding slot and one row, and emits nothing."""
    CHUNK = 1
    """A part of a prompt that isn't its end. It emits nothing."""
    LAST_CHUNK = 2
    """The end of a prompt, or all of it. It emits the first token."""
    DECODE = 3
    """The newest token and then drafts. It emits at least one token."""


class Work(NamedTuple):
    """One request's share of a step.

    Attributes:
        start: The position of its first row, which is how many tokens the target has cached.
        num_rows: The chunk's length. In decoding, one more than the most drafts to verify.
        backlog: How many of its steps in a row, just before this one, were planned with `defer`.
    """

    slot: int
    phase: Phase
    start: int
    num_rows: int
    backlog: int = 0


@dataclass(frozen=True, eq=False)
class SpecMetadata:
    """A planned step over B requests, T rows and R rows of logits. `plan_step` makes it.

    Attributes:
        layout: The rows of the target's pass.
        phases: [B], each request's `Phase`.
        backlogs: [B], each request's `Work.backlog`.
        input_ids, position_ids: [T], the target's inputs.
        logit_rows: [R], the rows that need logits: a chunk's last, and all that decode.
        logit_offsets: [B + 1], how those divide among the requests.
        drafts: The drafts under verification.
        draft_len: How deep to draft for the next step. At 0, a worker only keeps its state valid.
        defers: Whether a worker may put off even that, until a step that doesn't defer.
        bitmask: [R, ceil(V / 32)] int32, the tokens that each row may emit, in xgrammar's layout.
        forced_acceptance: For benchmarks only: accept this many drafts, whatever they are.
    """

    requests: RequestTable
    work: tuple[Work, ...]
    layout: RowLayout
    phases: Tensor
    backlogs: Tensor
    input_ids: Tensor
    position_ids: Tensor
    logit_rows: Tensor
    logit_offsets: Tensor
    drafts: Drafts
    draft_len: int
    defers: bool
    bitmask: Tensor | None = None
    forced_acceptance: float | None = None

    @property
    def slots(self) -> Tensor:
        """[B]"""
        return self.layout.slots

    @property
    def history(self) -> Tensor:
        """[slots, L], the columns of the token table that this step can reach."""
        reach = max(work.start + work.num_rows for work in self.work) + 1
        return self.requests.tokens[:, :reach]


@dataclass(frozen=True, eq=False)
class WorkerOutput:
    """What a step gave. The tensors are the caller's to keep: no later eager step writes to them.

    Attributes:
        new_tokens: [B, N + 1], the emitted tokens, padded with -1.
        new_tokens_lens: [B], how many; 0 for padding and for an unfinished prompt.
        path: [B, N + 1], the logits row within its request that emitted each token.
        error: [B] bool, set where the target's logits were unusable. End such a request.
        next_drafts: The drafts for the next step. They also wait in the `RequestTable`.
        next_new_tokens: [B, 1 + drafts], the newest token and then those drafts.
        logprobs: [B, N + 1], or None if no request wants them.
        top_tokens, top_logprobs: [B, N + 1, n], likewise.
    """

    new_tokens: Tensor
    new_tokens_lens: Tensor
    path: Tensor
    error: Tensor
    next_drafts: Drafts
    next_new_tokens: Tensor
    logprobs: Tensor | None = None
    top_tokens: Tensor | None = None
    top_logprobs: Tensor | None = None

    @property
    def next_draft_tokens(self) -> Tensor:
        """[B, drafts], padded with -1."""
        return self.next_drafts.tokens


def plan_step(
    requests: RequestTable,
    work: Sequence[Work],
    *,
    draft_len: int | None = None,
    draft_budget: int | None = None,
    defer: bool = False,
) -> SpecMetadata:
    """Lays out a step on the device, with no read-back, and changes nothing.

    Drafts that would pass the context limit are dropped.

    Args:
        draft_len: How deep to draft for the next step; by default as deep as the worker can.
        draft_budget: Verify only this many drafts in all: those likeliest to be accepted.
        defer: If the step neither prefills, verifies nor drafts, let the drafter sit it out, as
            it can up to `MAX_BACKLOG` times in a row. `SpecMetadata.defers` says whether it does.
    """
    needs, device = requests.needs, requests.device
    most_drafts = needs.max_drafts if draft_budget is None else min(draft_budget, needs.max_drafts)
    work = tuple(_fit(item, requests, most_drafts) for item in work)
    draft_limits = [item.num_rows - 1 if item.phase == Phase.DECODE else 0 for item in work]
    num_drafts = sum(draft_limits) if draft_budget is None else min(draft_budget, sum(draft_limits))
    num_rows = sum(item.num_rows for item in work) - sum(draft_limits) + num_drafts

    columns = [*zip(*work, strict=True), draft_limits]
    slots, phases, starts, row_counts, backlogs, counts = torch.tensor(columns, device=device)
    width = max(draft_limits)
    ranks = torch.arange(width, device=device)
    survival = requests.draft_survival[slots, :width]
    if num_drafts < sum(draft_limits):
        shares = _share_budget(survival.masked_fill(ranks >= counts[:, None], -1), num_drafts)
        row_counts, counts = row_counts - counts + shares, shares
    dropped = ranks >= counts[:, None]
    drafts = Drafts(
        tokens=requests.draft_tokens[slots, :width].masked_fill(dropped, -1),
        parents=requests.draft_parents[slots, :width],
        survival=survival.masked_fill(dropped, 0),
    )

    row_limits = tuple(item.num_rows for item in work)
    layout = RowLayout(slots, offsets_of(row_counts), starts, row_limits, num_rows)
    input_ids = requests.tokens[slots[layout.requests], layout.cells]
    position_ids = layout.cells
    if width:
        decodes = phases == Phase.DECODE
        nodes = layout.requests, layout.ranks * decodes[layout.requests]
        node_tokens = F.pad(drafts.tokens, (1, 0))[nodes].clamp(0, requests.vocab_size - 1)
        input_ids = torch.where(nodes[1] > 0, node_tokens, input_ids)
        if needs.branches:
            parents = F.pad(drafts.parents, (1, 0), value=-1)
            ancestors = tree_ancestors(parents, needs.max_depth)[nodes]
            position_ids = position_ids - nodes[1] + ancestors.sum(1) - 1
            tree_starts = torch.where(decodes, starts, starts + row_counts)
            layout = replace(layout, tree=TreeMask(tree_starts, ancestors))

    # The logits rows are the end of each request's rows, so a layout of their own finds them.
    first_rows = layout.last_rows - counts
    logit_limits = tuple(limit + 1 for limit in draft_limits)
    logits = RowLayout(
        slots, offsets_of(counts + 1), first_rows, logit_limits, len(work) + num_drafts
    )
    draft_len = needs.max_depth if draft_len is None else min(draft_len, needs.max_depth)
    can_wait = all(
        item.phase in (Phase.DECODE, Phase.PADDING) and item.backlog < MAX_BACKLOG for item in work
    )
    return SpecMetadata(
        requests=requests,
        work=work,
        layout=layout,
        phases=phases,
        backlogs=backlogs,
        input_ids=input_ids,
        position_ids=position_ids,
        logit_rows=logits.cells,
        logit_offsets=logits.offsets,
        drafts=drafts,
        draft_len=draft_len,
        defers=defer and can_wait and not draft_len and not num_drafts,
    )


def _fit(work: Work, requests: RequestTable, most_drafts: int) -> Work:
    """Checks one request's work, and cuts its drafts to those that the table has room for."""
    if (work.phase == Phase.PADDING) != (work.slot == requests.padding_slot):
        raise ValueError(f"{work}: padding, and only padding, uses slot {requests.padding_slot}")
    if not 0 <= work.slot <= requests.padding_slot or work.start < 0 or work.num_rows < 1:
        raise ValueError(f"{work} has a bad slot, start or number of rows")
    room = requests.max_seq_len - 1 - work.start
    if work.phase == Phase.DECODE and room > 0:
        return work._replace(num_rows=min(work.num_rows, most_drafts + 1, room))
    if work.num_rows > room:
        raise ValueError(f"{work} leaves no room within max_seq_len={requests.max_seq_len}")
    return work


def _share_budget(survival: Tensor, budget: int) -> Tensor:
    """[B], how many of the `budget` likeliest drafts in `survival` [B, N] are each request's."""
    batch = len(survival)
    # Ties go to the earlier draft, so that a draft's fate never hangs on those after it.
    chosen = survival.T.flatten().argsort(descending=True, stable=True)[:budget] % batch
    shares = torch.zeros(batch, dtype=torch.long, device=survival.device)
    return shares.index_add_(0, chosen, torch.ones_like(chosen))


def offsets_of(counts: Tensor) -> Tensor:
    """[B + 1], where each of B packed runs begins, and where the last ends."""
    return F.pad(counts.cumsum(0), (1, 0))
