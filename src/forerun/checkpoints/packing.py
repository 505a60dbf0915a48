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
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, self.bias, "none", [], "")


def pack_linears(model: nn.Module) -> None:
    """Replaces the large linear layers under `model` that oneDNN can run on this machine."""
    if not torch.backends.mkldnn.is_available():
        return
    dtypes = [torch.float32] + [torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                weight = child.weight
                if weight.is_cpu and weight.dtype in dtypes and weight.numel() >= MIN_PACKED_WEIGHTS:
                    setattr(parent, name, PackedLinear(child))
