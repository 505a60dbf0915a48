"""The step kernels in PyTorch."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.layout import RowLayout, TreeMask, offsets_of
from forerun.kernels.step.types import DraftTensors, Emitted, PackedRows, Phase, StepRows, StepSizes
from forerun.kernels.tree import tree_ancestors
from forerun.kernels.verify import VerifyOutput


def split_budget(work: Tensor, survival: Tensor, width: int, budget: int) -> Tensor:
    slots, phases, _, row_counts, _ = work.T
    counts = (row_counts - 1) * (phases == Phase.DECODE.value)
    is_offered = torch.arange(width, device=work.device) < counts[:, None]
    offered = survival[slots, :width].where(is_offered, -1).T.flatten()
    chosen = offered.argsort(descending=True, stable=True)[:budget]
    return torch.zeros_like(counts).index_add(
        0, chosen % len(counts), (offered[chosen] >= 0).long()
    )


def lay_out_rows(
    work: Tensor, counts: Tensor | None, tokens: Tensor, waiting: DraftTensors, sizes: StepSizes
) -> StepRows:
    slots, phases, starts, row_counts, backlogs = work.T.contiguous()
    decodes = phases == Phase.DECODE.value
    first_positions = starts + row_counts.masked_fill(decodes, 1)
    if counts is None:
        counts = (row_counts - 1) * decodes
    else:
        row_counts = torch.where(decodes, counts + 1, row_counts)
    dropped = torch.arange(sizes.width, device=work.device) >= counts[:, None]
    draft_tokens, parents, survival = (each[slots, : sizes.width] for each in waiting)
    drafts = DraftTensors(
        draft_tokens.masked_fill(dropped, -1), parents, survival.masked_fill(dropped, 0)
    )

    layout = RowLayout(slots, offsets_of(row_counts), starts, sizes.row_limits, sizes.num_rows)
    owners, indices, position_ids = layout.requests, layout.row_indices, layout.cells
    input_ids = tokens[slots[owners], position_ids]
    if sizes.num_drafts:
        nodes = indices * decodes[owners]
        node_tokens = F.pad(drafts.tokens, (1, 0))[owners, nodes].clamp(0, sizes.vocab_size - 1)
        input_ids = torch.where(nodes > 0, node_tokens, input_ids)
    if sizes.num_drafts and sizes.tree_depth:
        ancestors = tree_ancestors(F.pad(parents, (1, 0), value=-1), sizes.tree_depth)[
            owners, nodes
        ]
        layout = replace(layout, tree=TreeMask(starts.where(decodes, first_positions), ancestors))
        layout.knowing(requests=owners, row_indices=indices, cells=position_ids)
        position_ids = position_ids - nodes + ancestors.sum(1) - 1

    # The rows that need logits are the end of each request's, so a layout of their own finds them.
    logits = RowLayout(
        slots,
        offsets_of(counts + 1),
        starts=layout.last_rows - counts,
        row_limits=(sizes.width + 1,) * len(slots),
        num_rows=len(slots) + sizes.num_drafts,
    )
    inputs = input_ids, position_ids, logits.cells, logits.offsets
    return StepRows(layout, phases, backlogs, first_positions, *inputs, drafts)


def emit_tokens(
    verified: VerifyOutput,
    target: RowLayout,
    phases: Tensor,
    first_positions: Tensor,
    tokens: Tensor,
) -> Emitted:
    emits = phases >= Phase.LAST_CHUNK.value
    lengths = verified.lengths * emits
    depths = torch.arange(verified.tokens.shape[1], device=tokens.device)
    is_emitted = depths < lengths[:, None]
    # The last column takes the unwanted writes, and stays zero.
    columns = (first_positions[:, None] + depths).where(is_emitted, -1)
    tokens[target.slots[:, None], columns] = (verified.tokens * is_emitted).long()
    kept_rows = torch.where(phases == Phase.DECODE.value, lengths, target.row_counts)
    ends = target.starts + kept_rows
    new_tokens, newest = verified.tokens.where(is_emitted, -1), tokens[target.slots, ends]
    return Emitted(new_tokens, lengths, verified.error & emits, kept_rows, ends, newest)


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
    slots, earlier = target.slots, backlogs + window
    old_rows = torch.minimum(earlier, target.starts - shared_cells[slots])
    offsets = offsets_of(old_rows + kept_rows)
    layout = RowLayout(slots, offsets, target.starts - old_rows, row_limits, num_rows)
    owners = layout.requests
    indices = layout.row_indices - old_rows[owners]  # negative for a row of an earlier step
    sources = indices.clamp(min=0)
    if target.tree is not None:
        on_path = path[owners, sources.clamp(max=path.shape[1] - 1)]
        sources = torch.where(phases[owners] == Phase.DECODE.value, on_path, sources)
    places = (earlier[owners] + indices).where(indices < 0, -1)
    next_tokens = tokens[slots[owners], layout.cells + 1]
    return PackedRows(layout, target.offsets[owners] + sources, places, next_tokens)


def stage_drafts(
    drafts: DraftTensors,
    slots: Tensor,
    lengths: Tensor,
    newest: Tensor,
    waiting: DraftTensors,
    outputs: DraftTensors,
) -> Callable[[], None]:
    is_silent, size = lengths[:, None] == 0, drafts.tokens.shape[1]
    tokens = drafts.tokens.long().masked_fill(is_silent, -1)
    parents = drafts.parents.long()
    survival = drafts.survival.float().nan_to_num(0).masked_fill_(tokens < 0, 0)
    results = torch.cat([newest[:, None], tokens], dim=1), parents, survival
    spare = (0, waiting.tokens.shape[1] - size)
    stored = (
        F.pad(tokens, spare, value=-1),
        waiting.parents[slots].where(is_silent, F.pad(parents, spare)),
        F.pad(survival, spare),
    )

    def write() -> None:
        for output, result, buffer, rows in zip(outputs, results, waiting, stored, strict=True):
            output.copy_(result)
            buffer.index_copy_(0, slots, rows)

    return write
