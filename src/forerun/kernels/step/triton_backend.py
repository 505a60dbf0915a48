"""The step kernels in Triton. A program takes one request, and sums those before it itself."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.small import lanes_for, small_kernel
from forerun.kernels.step.types import DraftTensors, Emitted, PackedRows, Phase, StepRows, StepSizes
from forerun.kernels.verify import VerifyOutput

_DECODE, _LAST_CHUNK = tl.constexpr(int(Phase.DECODE)), tl.constexpr(int(Phase.LAST_CHUNK))
_WORK = tl.constexpr(5)  # columns of a request's work: slot, phase, start, rows, backlog
_TILE = tl.constexpr(256)
_ROWS = tl.constexpr(16)  # of a tile that has a column for each node, or each rival
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def split_budget(work: Tensor, survival: Tensor, width: int, budget: int) -> Tensor:
    counts = work.new_empty(len(work))
    split_budget_kernel[len(work),](
        work=work,
        survival=survival,
        max_drafts=survival.shape[1],
        width=width,
        budget=budget,
        counts=counts,
    )
    return counts


def lay_out_rows(
    work: Tensor, counts: Tensor | None, tokens: Tensor, waiting: DraftTensors, sizes: StepSizes
) -> StepRows:
    batch, width, new = len(work), sizes.width, work.new_empty
    tree = None
    if sizes.num_drafts and sizes.tree_depth:
        tree = TreeMask(new(batch), new(sizes.num_rows, 1 + width, dtype=torch.bool))
    layout = RowLayout(new(batch), new(batch + 1), new(batch), *sizes[:2], tree)
    drafts = DraftTensors(
        new(batch, width), new(batch, width), new(batch, width, dtype=torch.float32)
    )
    outputs = {name: new(batch) for name in ("phases", "backlogs", "first_positions")}
    outputs |= {"input_ids": new(sizes.num_rows), "position_ids": new(sizes.num_rows)}
    outputs |= {"logit_rows": new(batch + sizes.num_drafts), "logit_offsets": new(batch + 1)}
    lay_out_kernel[batch,](
        work=work,
        # Arguments that come and go are stood in for, so that one compilation serves every step.
        counts=work if counts is None else counts,
        has_counts=int(counts is not None),
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        **_named("waiting", waiting),
        max_drafts=waiting.tokens.shape[1],
        width=width,
        num_rows=sizes.num_rows,
        num_logit_rows=batch + sizes.num_drafts,
        vocab_size=sizes.vocab_size,
        tree_depth=sizes.tree_depth if tree else 0,
        slots=layout.slots,
        offsets=layout.offsets,
        starts=layout.starts,
        tree_starts=tree.starts if tree else work,
        ancestors=(tree.ancestors if tree else work).view(torch.uint8),
        **_named("draft", drafts),
        **outputs,
        NODES=lanes_for(1 + waiting.tokens.shape[1]),
    )
    return StepRows(layout, **outputs, drafts=drafts)


def emit_tokens(
    verified: VerifyOutput,
    target: RowLayout,
    phases: Tensor,
    first_positions: Tensor,
    tokens: Tensor,
) -> Emitted:
    like = verified.tokens, verified.lengths, verified.error, phases, phases, phases
    out = Emitted(*(each.new_empty(each.shape) for each in like))
    emit_kernel[len(phases),](
        verified_tokens=verified.tokens.contiguous(),
        verified_lengths=verified.lengths,
        verified_error=verified.error.view(torch.uint8),
        width=verified.tokens.shape[1],
        slots=target.slots,
        offsets=target.offsets,
        starts=target.starts,
        phases=phases,
        first_positions=first_positions,
        texts=tokens,
        texts_stride=tokens.stride(0),
        **out._replace(error=out.error.view(torch.uint8))._asdict(),
    )
    return out


def pack_kept_rows(
    target: RowLayout,
    phases: Tensor,
    backlogs: Tensor,
    kept_rows: Tensor,
    path: Tensor,
    tokens: Tensor,
    shared_cells: Tensor,
    window: int,
    row_limits: tuple[int, ...],
    num_rows: int,
) -> PackedRows:
    batch, new = len(phases), phases.new_empty
    layout = RowLayout(target.slots, new(batch + 1), new(batch), row_limits, num_rows)
    derived = {"last_rows": new(batch), "requests": new(num_rows), "cells": new(num_rows)}
    outputs = {name: new(num_rows) for name in PackedRows._fields[1:]}
    pack_kernel[batch,](
        slots=target.slots,
        target_offsets=target.offsets,
        target_starts=target.starts,
        phases=phases,
        backlogs=backlogs,
        kept_rows=kept_rows,
        path=path.contiguous(),
        path_width=0 if target.tree is None else path.shape[1],
        tokens=tokens,
        tokens_stride=tokens.stride(0),
        shared_cells=shared_cells,
        window=window,
        num_rows=num_rows,
        offsets=layout.offsets,
        starts=layout.starts,
        **derived,
        **outputs,
    )
    return PackedRows(layout.knowing(**derived), **outputs)


def stage_drafts(
    drafts: DraftTensors,
    slots: Tensor,
    lengths: Tensor,
    newest: Tensor,
    waiting: DraftTensors,
    outputs: DraftTensors,
) -> Callable[[], None]:
    strides = {
        f"{name}_{kind}_stride": stride
        for name, tensor in drafts._asdict().items()
        for kind, stride in zip(("row", "column"), tensor.stride(), strict=True)
    }

    def write() -> None:
        store_drafts_kernel[len(slots),](
            **drafts._asdict(),
            **strides,
            size=drafts.tokens.shape[1],
            slots=slots,
            lengths=lengths,
            newest=newest,
            **_named("waiting", waiting),
            max_drafts=waiting.tokens.shape[1],
            joined=outputs.tokens,
            cleaned_parents=outputs.parents,
            cleaned_survival=outputs.survival,
        )

    return write


def _named(prefix: str, drafts: DraftTensors) -> dict[str, Tensor]:
    return {f"{prefix}_{name}": tensor for name, tensor in drafts._asdict().items()}


@small_kernel
def split_budget_kernel(
    work: tl.tensor,
    survival: tl.tensor,
    max_drafts: tl.tensor,
    width: tl.tensor,
    budget: tl.tensor,
    counts: tl.tensor,
) -> None:
    """Counts the drafts that fewer than `budget` others beat."""
    request, batch = tl.program_id(0), tl.num_programs(0)
    count = 0
    for first in range(0, width, _ROWS):
        # Drafts are numbered by depth, and then by request.
        own = (first + tl.arange(0, _ROWS)) * batch + request
        own_chances = _offered(work, survival, max_drafts, own, batch, width)[:, None]
        beaten = tl.zeros((_ROWS, _TILE), tl.int32)
        for first_rival in range(0, batch * width, _TILE):
            rivals = first_rival + tl.arange(0, _TILE)
            chances = _offered(work, survival, max_drafts, rivals, batch, width)[None, :]
            wins_tie = (chances == own_chances) & (rivals[None, :] < own[:, None])
            beaten += ((chances > own_chances) | wins_tie).to(tl.int32)
        is_chosen = (tl.sum(beaten, 1)[:, None] < budget) & (own_chances >= 0)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts + request, count)


@triton.jit
def _offered(
    work: tl.tensor,
    survival: tl.tensor,
    max_drafts: tl.tensor,
    drafts: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The survival of some drafts, or -1 for one that isn't offered."""
    work, depths = work + drafts % batch * _WORK, drafts // batch
    is_offered = (tl.load(work + 1) == _DECODE) & (
        depths < tl.minimum(tl.load(work + 3) - 1, width)
    )
    return tl.load(survival + tl.load(work) * max_drafts + depths, is_offered, -1.0)


@triton.jit
def _rows_and_drafts(
    work: tl.tensor,
    counts: tl.tensor,
    has_counts: tl.tensor,
    requests: tl.tensor,
    exists: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    decodes = tl.load(work + requests * _WORK + 1, exists, 0) == _DECODE
    rows = tl.load(work + requests * _WORK + 3, exists, 0)
    allowed = tl.load(counts + requests, exists, 0)
    drafts = tl.where(decodes, tl.where(has_counts != 0, allowed, rows - 1), 0)
    return tl.where(decodes, drafts + 1, rows), drafts


@small_kernel
def lay_out_kernel(
    work: tl.tensor,
    counts: tl.tensor,
    has_counts: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    waiting_tokens: tl.tensor,
    waiting_parents: tl.tensor,
    waiting_survival: tl.tensor,
    max_drafts: tl.tensor,
    width: tl.tensor,
    num_rows: tl.tensor,
    num_logit_rows: tl.tensor,
    vocab_size: tl.tensor,
    tree_depth: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    tree_starts: tl.tensor,
    ancestors: tl.tensor,
    draft_tokens: tl.tensor,
    draft_parents: tl.tensor,
    draft_survival: tl.tensor,
    phases: tl.tensor,
    backlogs: tl.tensor,
    first_positions: tl.tensor,
    input_ids: tl.tensor,
    position_ids: tl.tensor,
    logit_rows: tl.tensor,
    logit_offsets: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    is_last = request == tl.num_programs(0) - 1
    offset, logit_offset = tl.zeros((), tl.int64), request.to(tl.int64)
    for first in range(0, request, _TILE):
        others = first + tl.arange(0, _TILE)
        their_rows, their_drafts = _rows_and_drafts(
            work, counts, has_counts, others, others < request
        )
        offset += tl.sum(their_rows)
        logit_offset += tl.sum(their_drafts)
    rows, drafts = _rows_and_drafts(work, counts, has_counts, request, request >= 0)
    work += request * _WORK
    slot, phase, start = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    decodes = phase == _DECODE
    tl.store(slots + request, slot)
    tl.store(phases + request, phase)
    tl.store(starts + request, start)
    tl.store(backlogs + request, tl.load(work + 4))
    tl.store(first_positions + request, start + tl.where(decodes, 1, rows))
    tl.store(tree_starts + request, start + tl.where(decodes, 0, rows), tree_depth > 0)
    tl.store(offsets + request, offset)
    tl.store(offsets + request + 1, offset + rows, is_last)
    tl.store(logit_offsets + request, logit_offset)
    tl.store(logit_offsets + request + 1, logit_offset + drafts + 1, is_last)

    lanes = tl.arange(0, NODES)
    waiting, own, inside = slot * max_drafts + lanes, request * width + lanes, lanes < width
    tl.store(draft_tokens + own, tl.load(waiting_tokens + waiting, lanes < drafts, -1), inside)
    tl.store(draft_parents + own, tl.load(waiting_parents + waiting, inside, 0), inside)
    tl.store(draft_survival + own, tl.load(waiting_survival + waiting, lanes < drafts, 0.0), inside)

    # The last request also fills the padding, with its last row.
    end = tl.where(is_last, num_logit_rows - logit_offset, drafts + 1).to(tl.int32)
    for first in range(0, end, _TILE):
        places = first + tl.arange(0, _TILE)
        chosen = offset + rows - 1 - drafts + tl.minimum(places, drafts)
        tl.store(logit_rows + logit_offset + places, chosen, places < end)
    end = tl.where(is_last, num_rows - offset, rows).to(tl.int32)
    for first in range(0, end, _TILE):
        places = first + tl.arange(0, _TILE)
        indices = tl.minimum(places, rows - 1)
        nodes = tl.where(decodes, indices, 0)
        drafted = tl.load(waiting_tokens + slot * max_drafts + nodes - 1, nodes > 0, 0)
        known = tl.load(tokens + slot * tokens_stride + start + indices, nodes == 0, 0)
        token = tl.where(nodes > 0, tl.minimum(tl.maximum(drafted, 0), vocab_size - 1), known)
        tl.store(input_ids + offset + places, token, places < end)
        tl.store(
            position_ids + offset + places,
            start + indices,
            places < tl.where(tree_depth > 0, 0, end),
        )
    for first in range(0, tl.where(tree_depth > 0, end, 0), _ROWS):
        own_places = first + tl.arange(0, _ROWS)
        own_indices = tl.minimum(own_places, rows - 1)
        walkers = tl.where(decodes, own_indices, 0)
        root = start + own_indices - walkers
        marks = tl.zeros((_ROWS, NODES), tl.int32)
        for _ in range(tl.where(decodes, tree_depth + 1, 1)):
            marks |= (lanes[None, :] == walkers[:, None]).to(tl.int32)
            has_parent = (walkers > 0) & (walkers <= width)
            walkers = tl.load(waiting_parents + slot * max_drafts + walkers - 1, has_parent, -1)
        entries = (offset + own_places[:, None]) * (1 + width) + lanes[None, :]
        tl.store(
            ancestors + entries, marks, (own_places[:, None] < end) & (lanes[None, :] <= width)
        )
        tl.store(position_ids + offset + own_places, root + tl.sum(marks, 1) - 1, own_places < end)


@small_kernel
def emit_kernel(
    verified_tokens: tl.tensor,
    verified_lengths: tl.tensor,
    verified_error: tl.tensor,
    width: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    phases: tl.tensor,
    first_positions: tl.tensor,
    texts: tl.tensor,
    texts_stride: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    error: tl.tensor,
    kept_rows: tl.tensor,
    ends: tl.tensor,
    newest: tl.tensor,
) -> None:
    request = tl.program_id(0)
    phase, text = tl.load(phases + request), texts + tl.load(slots + request) * texts_stride
    emits = phase >= _LAST_CHUNK
    length, own = tl.load(verified_lengths + request, emits, 0), verified_tokens + request * width
    for first in range(0, width, _TILE):
        depths = first + tl.arange(0, _TILE)
        emitted = tl.load(own + depths, depths < length, -1)
        tl.store(tokens + request * width + depths, emitted, depths < width)
        tl.store(text + tl.load(first_positions + request) + depths, emitted, depths < length)
    rows = tl.load(offsets + request + 1) - tl.load(offsets + request)
    kept = tl.where(phase == _DECODE, length, rows)
    end = tl.load(starts + request) + kept
    tl.store(lengths + request, length)
    tl.store(error + request, tl.load(verified_error + request, emits, 0))
    tl.store(kept_rows + request, kept)
    tl.store(ends + request, end)
    # An emitted token comes from its source, as another thread is writing it to the text.
    last = tl.load(own + length - 1, emits, 0) + tl.load(text + end, phase < _LAST_CHUNK, 0)
    tl.store(newest + request, last)


@triton.jit
def _old_rows(
    slots: tl.tensor,
    starts: tl.tensor,
    backlogs: tl.tensor,
    shared_cells: tl.tensor,
    window: tl.tensor,
    requests: tl.tensor,
) -> tl.tensor:
    own_cells = tl.load(starts + requests) - tl.load(shared_cells + tl.load(slots + requests))
    return tl.minimum(tl.load(backlogs + requests) + window, own_cells)


@small_kernel
def pack_kernel(
    slots: tl.tensor,
    target_offsets: tl.tensor,
    target_starts: tl.tensor,
    phases: tl.tensor,
    backlogs: tl.tensor,
    kept_rows: tl.tensor,
    path: tl.tensor,
    path_width: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    shared_cells: tl.tensor,
    window: tl.tensor,
    num_rows: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    last_rows: tl.tensor,
    requests: tl.tensor,
    cells: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    next_tokens: tl.tensor,
) -> None:
    request = tl.program_id(0)
    is_last, offset = request == tl.num_programs(0) - 1, tl.zeros((), tl.int64)
    for first in range(0, request, _TILE):
        others = tl.minimum(first + tl.arange(0, _TILE), request)
        theirs = _old_rows(slots, target_starts, backlogs, shared_cells, window, others)
        offset += tl.sum(tl.where(others < request, theirs + tl.load(kept_rows + others), 0))
    old = _old_rows(slots, target_starts, backlogs, shared_cells, window, request)
    rows, start = old + tl.load(kept_rows + request), tl.load(target_starts + request)
    tl.store(offsets + request, offset)
    tl.store(offsets + request + 1, offset + rows, is_last)
    tl.store(starts + request, start - old)
    tl.store(last_rows + request, offset + rows - 1)

    text = tokens + tl.load(slots + request) * tokens_stride
    follows_path = (path_width > 0) & (tl.load(phases + request) == _DECODE)
    earlier = tl.load(backlogs + request) + window
    end = tl.where(is_last, num_rows - offset, rows).to(tl.int32)
    for first in range(0, end, _TILE):
        own = first + tl.arange(0, _TILE)
        indices = tl.minimum(own, rows - 1) - old  # negative for a row of an earlier step
        source, out, inside = tl.maximum(indices, 0), offset + own, own < end
        on_path = tl.load(
            path + request * path_width + source, own < tl.where(follows_path, end, 0), 0
        )
        source = tl.load(target_offsets + request) + tl.where(follows_path, on_path, source)
        tl.store(requests + out, request, inside)
        tl.store(cells + out, start + indices, inside)
        tl.store(sources + out, source, inside)
        tl.store(places + out, tl.where(indices < 0, earlier + indices, -1), inside)
        tl.store(next_tokens + out, tl.load(text + start + indices + 1), inside)


@small_kernel
def store_drafts_kernel(
    tokens: tl.tensor,
    parents: tl.tensor,
    survival: tl.tensor,
    tokens_row_stride: tl.tensor,
    tokens_column_stride: tl.tensor,
    parents_row_stride: tl.tensor,
    parents_column_stride: tl.tensor,
    survival_row_stride: tl.tensor,
    survival_column_stride: tl.tensor,
    size: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    newest: tl.tensor,
    waiting_tokens: tl.tensor,
    waiting_parents: tl.tensor,
    waiting_survival: tl.tensor,
    max_drafts: tl.tensor,
    joined: tl.tensor,
    cleaned_parents: tl.tensor,
    cleaned_survival: tl.tensor,
) -> None:
    request = tl.program_id(0)
    emits = tl.load(lengths + request) > 0
    tl.store(joined + request * (1 + size), tl.load(newest + request))
    for first in range(0, max_drafts, _TILE):
        lanes = first + tl.arange(0, _TILE)
        inside = lanes < size
        token = tl.load(
            tokens + request * tokens_row_stride + lanes * tokens_column_stride,
            lanes < tl.where(emits, size, 0),
            -1,
        )
        parent = tl.load(
            parents + request * parents_row_stride + lanes * parents_column_stride, inside, 0
        )
        chance = tl.load(
            survival + request * survival_row_stride + lanes * survival_column_stride,
            token >= 0,
            0.0,
        ).to(tl.float32)
        chance = tl.where(
            chance == chance, tl.minimum(tl.maximum(chance, -_LARGEST), _LARGEST), 0.0
        )
        tl.store(joined + request * (1 + size) + 1 + lanes, token, inside)
        tl.store(cleaned_parents + request * size + lanes, parent, inside)
        tl.store(cleaned_survival + request * size + lanes, chance, inside)
        # Padding shares one slot, and a request that is silent has no drafts there yet.
        waiting, is_stored = (
            tl.load(slots + request) * max_drafts + lanes,
            lanes < tl.where(emits, max_drafts, 0),
        )
        tl.store(waiting_tokens + waiting, token, is_stored)
        tl.store(waiting_parents + waiting, parent, is_stored)
        tl.store(waiting_survival + waiting, chance, is_stored)
