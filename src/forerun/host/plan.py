"""From the host's schedule to a step's tensors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host.drafts import Drafts
from forerun.host.requests import RequestTable
from forerun.host.step import MAX_BACKLOG, Phase, SpecMetadata, StepShape, Work
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.tree import tree_ancestors


def plan_step(
    requests: RequestTable,
    work: Sequence[Work],
    *,
    draft_len: int | None = None,
    draft_budget: int | None = None,
    defer: bool = False,
) -> SpecMetadata:
    """Lays out a step on the device, with no read-back, and changes nothing.

    It is `shape_step`, which explains the keywords, and then `lay_out_step`.
    """
    shape = shape_step(requests, work, draft_len=draft_len, draft_budget=draft_budget, defer=defer)
    return lay_out_step(requests, shape, torch.tensor(shape.work, device=requests.device))


def shape_step(
    requests: RequestTable,
    work: Sequence[Work],
    *,
    draft_len: int | None = None,
    draft_budget: int | None = None,
    defer: bool = False,
) -> StepShape:
    """The host's part of planning. Drafts that would pass the context limit are dropped.

    Args:
        draft_len: How deep to draft for the next step; by default as deep as the worker can.
        draft_budget: Verify only this many drafts in all: those likeliest to be accepted.
        defer: If the step neither prefills, verifies nor drafts, let the drafter sit it out, as
            it can up to `MAX_BACKLOG` times in a row. The result's `defers` says whether it does.
    """
    needs = requests.needs
    budget = len(work) * needs.max_drafts if draft_budget is None else draft_budget
    fitted = tuple(_fit(item, requests, min(budget, needs.max_drafts)) for item in work)
    slots = [item.slot for item in work if item.phase != Phase.PADDING]
    if not work or len(set(slots)) < len(slots):
        raise ValueError(f"a step needs some work, and a slot only once, but has slots {slots}")
    num_drafts = min(budget, sum(item.num_drafts for item in fitted))
    draft_len = needs.max_depth if draft_len is None else min(draft_len, needs.max_depth)
    can_wait = all(
        item.phase in (Phase.DECODE, Phase.PADDING) and item.backlog < MAX_BACKLOG for item in work
    )
    defers = defer and can_wait and not draft_len and not num_drafts
    return StepShape(fitted, num_drafts, draft_len, defers)


def lay_out_step(requests: RequestTable, shape: StepShape, work: Tensor) -> SpecMetadata:
    """The device's part of planning. It can be captured, with the passes that follow it.

    Args:
        work: [B, 5], each request's real `Work`, within the bounds of `shape`.
    """
    needs = requests.needs
    slots, phases, starts, row_counts, backlogs = work.T.contiguous()
    decodes = phases == Phase.DECODE
    offered = (row_counts - 1) * decodes
    drafts, counts = _drafts_to_verify(requests, shape, slots, offered)
    row_counts = row_counts - offered + counts

    row_limits = tuple(item.num_rows for item in shape.work)
    num_rows = sum(item.num_rows - item.num_drafts for item in shape.work) + shape.num_drafts
    layout = RowLayout(slots, offsets_of(row_counts), starts, row_limits, num_rows)
    input_ids = requests.tokens[slots[layout.requests], layout.cells]
    position_ids = layout.cells
    if shape.num_drafts:
        nodes = layout.row_indices * decodes[layout.requests]
        node_tokens = F.pad(drafts.tokens, (1, 0))[layout.requests, nodes]
        input_ids = torch.where(nodes > 0, node_tokens.clamp(0, requests.vocab_size - 1), input_ids)
        if needs.branches:
            parents = F.pad(drafts.parents, (1, 0), value=-1)
            ancestors = tree_ancestors(parents, needs.max_depth)[layout.requests, nodes]
            position_ids = position_ids - nodes + ancestors.sum(1) - 1
            tree_starts = torch.where(decodes, starts, starts + row_counts)
            layout = replace(layout, tree=TreeMask(tree_starts, ancestors))

    # The rows that need logits are the end of each request's, so a layout of their own finds them.
    logits = RowLayout(
        slots,
        offsets_of(counts + 1),
        starts=layout.last_rows - counts,
        row_limits=tuple(item.num_drafts + 1 for item in shape.work),
        num_rows=len(shape.work) + shape.num_drafts,
    )
    return SpecMetadata(
        requests=requests,
        work=shape.work,
        layout=layout,
        phases=phases,
        backlogs=backlogs,
        input_ids=input_ids,
        position_ids=position_ids,
        logit_rows=logits.cells,
        logit_offsets=logits.offsets,
        drafts=drafts,
        draft_len=shape.draft_len,
        defers=shape.defers,
        request_ids=shape.request_ids,
        prices=shape.prices,
    )


def split_budget(survival: Tensor, counts: Tensor, budget: int) -> Tensor:
    """[B], how many of its first `counts` [B] drafts each request has among the likeliest.

    Args:
        survival: [B, N].
    """
    indices = torch.arange(survival.shape[1], device=survival.device)
    # Ties go to the earlier draft, so that a draft's fate never hangs on those after it.
    offered = survival.masked_fill(indices >= counts[:, None], -1).T.flatten()
    chosen = offered.argsort(descending=True, stable=True)[:budget]
    is_real = offered[chosen] >= 0
    return torch.zeros_like(counts).index_add(0, chosen % len(counts), is_real.long())


def offsets_of(counts: Tensor) -> Tensor:
    """[B + 1], where each of B packed runs begins, and where the last ends."""
    return F.pad(counts.cumsum(0), (1, 0))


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


def _drafts_to_verify(
    requests: RequestTable, shape: StepShape, slots: Tensor, counts: Tensor
) -> tuple[Drafts, Tensor]:
    """The likeliest of each request's first `counts` [B] drafts, and how many those are."""
    limits = [item.num_drafts for item in shape.work]
    width = max(limits)
    indices = torch.arange(width, device=slots.device)
    survival = requests.draft_survival[slots, :width]
    if shape.num_drafts < sum(limits):
        counts = split_budget(survival, counts, shape.num_drafts)
    dropped = indices >= counts[:, None]
    tokens = requests.draft_tokens[slots, :width].masked_fill(dropped, -1)
    parents = requests.draft_parents[slots, :width]
    return Drafts(tokens, parents, survival.masked_fill(dropped, 0)), counts
