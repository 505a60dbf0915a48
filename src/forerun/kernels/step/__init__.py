"""A step's bookkeeping on the device: laying it out, emitting, packing, and storing drafts."""

from forerun.kernels.step.launch import (
    emit_tokens,
    lay_out_rows,
    pack_kept_rows,
    split_budget,
    stage_drafts,
)
from forerun.kernels.step.types import DraftTensors, Phase

__all__ = [
    "DraftTensors",
    "Phase",
    "emit_tokens",
    "lay_out_rows",
    "pack_kept_rows",
    "split_budget",
    "stage_drafts",
]
