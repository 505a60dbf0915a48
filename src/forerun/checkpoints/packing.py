"""Weights laid out for oneDNN, which more than halves a CPU's time for a few rows."""

import torch
from torch import Tensor, nn

# Below this, the call costs more than the product.
MIN_PACKED_WEIGHTS = 1 << 15


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference on the CPU. `weight` stays readable, but isn't what runs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        self.repack()

    def repack(self) -> None:
        """Catches up with a change to `weight`."""
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), None)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, self.bias, "none", [], "")


def packed(module: nn.Module) -> nn.Module:
    """`module`, or its packed form if it is a large linear layer that oneDNN can run here."""
    if type(module) is not nn.Linear or not torch.backends.mkldnn.is_available():
        return module
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return module  # someone has changed what it computes
    weight = module.weight
    supported = weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    is_worth_it = (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and supported
        and weight.numel() >= MIN_PACKED_WEIGHTS
    )
    return PackedLinear(module) if is_worth_it else module


def pack_linears(model: nn.Module) -> None:
    """Packs every layer under `model` that gains by it."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, packed(child))


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """A frozen linear layer over an existing [out, in] weight."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return packed(linear)
