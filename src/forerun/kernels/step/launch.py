"""Launchers of the step kernels. They take a step's and its table's own tensors, on trust."""

from collections.abc import Callable

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.layout import RowLayout
from forerun.kernels.step import torch_backend
from forerun.kernels.step.types import DraftTensors, Emitted, PackedRows, StepRows, StepSizes
from forerun.kernels.verify import VerifyOutput


def split_budget(work: Tensor, survival: Tensor, width: int, budget: int) -> Tensor:
    """[B], how many of its drafts each request has among the batch's `budget` likeliest.

    Ties go to the earlier draft, so that a draft's fate never hangs on those after it.

    Args:
        work: [B, 5], each request's `Work`.
        survival: [slots, N], of which the first `width` columns count.
    """
    return backend.choose(torch_backend, work).split_budget(work, survival, width, budget)


def lay_out_rows(
    work: Tensor, counts: Tensor | None, tokens: Tensor, waiting: DraftTensors, sizes: StepSizes
) -> StepRows:
    """Packs each request's chunk, or its newest token and its drafts.

    Args:
        counts: [B], how many drafts each request verifies. None is all that `work` offers.
        tokens: [slots, L], the requests' texts.
    """
    return backend.choose(torch_backend, work).lay_out_rows(work, counts, tokens, waiting, sizes)


def emit_tokens(
    verified: VerifyOutput,
    target: RowLayout,
    phases: Tensor,
    first_positions: Tensor,
    tokens: Tensor,
) -> Emitted:
    """Silences the requests that emit nothing, and writes the others' tokens to `tokens`."""
    kernels = backend.choose(torch_backend, tokens)
    return kernels.emit_tokens(verified, target, phases, first_positions, tokens)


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
    """Packs each request's `window` and backlog of earlier rows, and then those that it keeps.

    Earlier rows that lie in cells from a prefix cache, `shared_cells` [slots], are left out.
    """
    inputs = target, phases, backlogs, kept_rows, path, tokens, shared_cells
    kernels = backend.choose(torch_backend, tokens)
    return kernels.pack_kept_rows(*inputs, window, row_limits, num_rows)


def stage_drafts(
    drafts: DraftTensors, slots: Tensor, lengths: Tensor, newest: Tensor, waiting: DraftTensors
) -> tuple[DraftTensors, Tensor, Callable[[], None]]:
    """Prepares to store the drafts of the requests that emitted `lengths` [B] tokens.

    Returns:
        The drafts, cleaned; [B, 1 + N], the `newest` token and then theirs; and the write, which
        allocates nothing. The first two are filled only once it has been called.
    """
    batch, size = drafts.tokens.shape
    joined, parents = slots.new_empty(batch, 1 + size), slots.new_empty(batch, size)
    outputs = DraftTensors(joined, parents, torch.empty_like(parents, dtype=torch.float32))
    kernels = backend.choose(torch_backend, slots)
    write = kernels.stage_drafts(drafts, slots, lengths, newest, waiting, outputs)
    return outputs._replace(tokens=joined[:, 1:]), joined, write
