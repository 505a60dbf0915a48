"""Weights laid out for speed: joined into fewer products, and on a CPU packed for oneDNN."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below this, the call costs more than the product.
MIN_PACKED_WEIGHTS = 1 << 15


class Projection:
    """Linear layers that read the same rows, run as one. Their outputs lie side by side.

    Args:
        may_move: Whether the layers' weights may become views of one matrix. On a GPU, weights
            that must stay where they are take a product each, as a copy would double their memory.
    """

    def __init__(self, linears: Sequence[Any], may_move: bool = False) -> None:
        self._parts = [(linear.weight, linear.bias) for linear in linears]
        self._packed: tuple[Tensor, Tensor | None] | None = None
        if _gains_by_packing([weight for weight, _ in self._parts]):
            self._pack()
        elif may_move and len(linears) > 1:
            weight, bias = self._joined()
            sizes = [len(linear.weight) for linear in linears]
            for index, linear in enumerate(linears):
                linear.weight.data = weight.split(sizes)[index]
                if bias is not None:
                    linear.bias.data = bias.split(sizes)[index]
            self._parts = [(weight, bias)]

    def __call__(self, rows: Tensor) -> Tensor:
        if self._packed is not None:
            return torch.ops.mkldnn._linear_pointwise.default(rows, *self._packed, "none", [], "")
        outputs = [F.linear(rows, weight, bias) for weight, bias in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def add_to(self, total: Tensor, rows: Tensor) -> Tensor:
        """Adds the output for `rows` [T, in] to `total` [T, out], in place."""
        if self._packed is None and len(self._parts) == 1 and self._parts[0][1] is None:
            return total.addmm_(rows, self._parts[0][0].T)
        return total.add_(self(rows))

    def refresh(self) -> None:
        """Catches up with a change to the layers' weights."""
        if self._packed is not None:
            self._pack()

    def _pack(self) -> None:
        weight, bias = self._joined()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, None), bias

    def _joined(self) -> tuple[Tensor, Tensor | None]:
        weights, biases = zip(*self._parts, strict=True)
        return _join(weights), None if biases[0] is None else _join(biases)


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference on the CPU. `weight` stays readable, but isn't what runs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias
        self._projection = Projection([linear])

    def refresh(self) -> None:
        self._projection.refresh()

    def forward(self, rows: Tensor) -> Tensor:
        return self._projection(rows)


def is_unaltered(module: nn.Module) -> bool:
    """Whether nobody has changed what a module computes, with a hook or by replacing `forward`."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def packed(module: nn.Module) -> nn.Module:
    """`module`, or its packed form if it is a large linear layer that oneDNN can run here."""
    if type(module) is nn.Linear and is_unaltered(module) and _gains_by_packing([module.weight]):
        return PackedLinear(module)
    return module


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """A frozen linear layer over an existing [out, in] weight."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return packed(linear)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).detach()


def _gains_by_packing(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    if (
        type(first) is not nn.Parameter
        or not first.is_cpu
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    supported = first.dtype == torch.float32 or (
        first.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return supported and sum(weight.numel() for weight in weights) >= MIN_PACKED_WEIGHTS
