"""From the host's schedule to a step's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.host.drafts import Drafts
from forerun.host.requests import RequestTable
from forerun.host.step import MAX_BACKLOG, Phase, SpecMetadata, StepShape, Work
from forerun.kernels.step import lay_out_rows, split_budget
from forerun.kernels.step.types import StepSizes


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
    needs, limits = requests.needs, [item.num_drafts for item in shape.work]
    sizes = StepSizes(
        row_limits=tuple(item.num_rows for item in shape.work),
        num_rows=sum(item.num_rows for item in shape.work) - sum(limits) + shape.num_drafts,
        width=max(limits),
        num_drafts=shape.num_drafts,
        tree_depth=needs.max_depth if needs.branches else 0,
        vocab_size=requests.vocab_size,
    )
    work, counts = work.contiguous(), None
    if shape.num_drafts < sum(limits):
        counts = split_budget(work, requests.draft_survival, sizes.width, shape.num_drafts)
    rows = lay_out_rows(work, counts, requests.tokens, requests.waiting_drafts, sizes)
    tensors = rows._asdict()
    tensors["drafts"] = Drafts(*rows.drafts)
    return SpecMetadata(
        requests=requests,
        work=shape.work,
        **tensors,
        draft_len=shape.draft_len,
        defers=shape.defers,
        request_ids=shape.request_ids,
        prices=shape.prices,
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
