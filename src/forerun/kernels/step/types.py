"""What the step kernels take and give. Integer tensors are int64 unless it says otherwise."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from forerun.kernels.layout import RowLayout


class Phase(IntEnum):
    PADDING = 0
    """Fills a batch. It uses the padding slot and one row, and emits nothing."""
    CHUNK = 1
    """A part of a prompt that isn't its end. It emits nothing."""
    LAST_CHUNK = 2
    """The end of a prompt, or all of it. It emits the first token."""
    DECODE = 3
    """The newest token and then drafts. It emits at least one token."""


class DraftTensors(NamedTuple):
    """The fields of `Drafts`: [B, N], or [slots, N] in a `RequestTable`."""

    tokens: Tensor
    parents: Tensor
    survival: Tensor


class StepSizes(NamedTuple):
    """The plain numbers of a step.

    Attributes:
        row_limits, num_rows: As in `RowLayout`.
        width: The most drafts of one request.
        num_drafts: The most drafts in all.
        tree_depth: How deep the drafts go if they form trees, and otherwise 0.
    """

    row_limits: tuple[int, ...]
    num_rows: int
    width: int
    num_drafts: int
    tree_depth: int
    vocab_size: int


class StepRows(NamedTuple):
    """`SpecMetadata` describes these."""

    layout: RowLayout
    phases: Tensor
    backlogs: Tensor
    first_positions: Tensor
    input_ids: Tensor
    position_ids: Tensor
    logit_rows: Tensor
    logit_offsets: Tensor
    drafts: DraftTensors


class Emitted(NamedTuple):
    """`Accepted` describes these."""

    tokens: Tensor
    lengths: Tensor
    error: Tensor
    kept_rows: Tensor
    ends: Tensor
    newest: Tensor


class PackedRows(NamedTuple):
    """T rows for a drafter to catch up on.

    Attributes:
        sources: [T], each row's source in the target's pass.
        places: [T], or else its place among its request's earlier rows. -1 for a row of this pass.
        next_tokens: [T], the token after each row.
    """

    layout: RowLayout
    sources: Tensor
    places: Tensor
    next_tokens: Tensor
