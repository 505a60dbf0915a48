"""Choosing how MoE layers run their experts: with fixed shapes, and as a graph can replay them."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from forerun.models.quantised import is_dense

BY_ROWS = "forerun_by_rows"
# `batched_mm` copies an expert for each row and choice, so it is for one request's drafts only.
MAX_BATCHED_ROWS = 16
# transformers' defaults. Its "auto" weighs the cost of launches, which a graph doesn't pay.
_DEFAULTS = {"eager", "auto", "grouped_mm"}


def choose_experts(model: PreTrainedModel) -> None:
    """Sets the implementation, unless the caller loaded the model with another than the default."""
    stacks = [
        weight
        for module in model.modules()
        if hasattr(module, "has_gate")
        for weight in module.parameters(recurse=False)
    ]
    # Quantised experts run as their library chose.
    if not stacks or not all(map(is_dense, stacks)):
        return
    # A grouped product takes no float64, and only rows of whole 16-byte words.
    if any(
        stack.dtype == torch.float64 or size * stack.dtype.itemsize % 16
        for stack in stacks
        for size in stack.shape[1:]
    ):
        model.set_experts_implementation("batched_mm")
    elif _DEFAULTS.issuperset(model.get_experts_implementation().values()):
        waits = grouped_mm_waits(stacks[0].device, stacks[0].dtype)
        model.set_experts_implementation(BY_ROWS if waits else "grouped_mm")


def grouped_mm_waits(device: torch.device, dtype: torch.dtype) -> bool:
    """torch has a kernel for bfloat16 on sm_90 and sm_100. Elsewhere it reads the offsets back."""
    if device.type != "cuda":
        return False
    has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (
        9,
        10,
    )
    return not (has_kernel and dtype == torch.bfloat16)


def _by_rows(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Goes by the shape alone, so that a capture records what its eager dummy run did."""
    name = "batched_mm" if len(hidden_states) <= MAX_BATCHED_ROWS else "grouped_mm"
    return ALL_EXPERTS_FUNCTIONS[name](experts, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(BY_ROWS, _by_rows)
