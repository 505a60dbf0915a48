"""Rough, quick arithmetic on a CPU, for a model that only drafts and so can't change the output."""

import torch
from torch import Tensor

# The kernel widens the weights anew for each block of this many rows, so more gain nothing by it.
MAX_ROWS = 4
# It reads whole vectors of this many weights.
VECTOR = 16
LARGEST = 127
_ZERO = torch.zeros((), dtype=torch.bfloat16, device="cpu")


def rough_rms_norm(
    rows: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
) -> Tensor:
    """`rms_norm` in half as many operations, as it stays in the rows' dtype. Not for float16."""
    if residual is not None:
        rows.add_(residual)
    size = weight.shape[0]
    norms = torch.linalg.vector_norm(rows, 2, 1, True).clamp_(min=(eps * size) ** 0.5)
    return torch.addcdiv(_ZERO, rows * weight, norms, value=size**0.5)


class Int8Matrix:
    """An [out, in] matrix with a scale for each output. Its operator is private in torch."""

    def __init__(self, matrix: Tensor) -> None:
        wide = matrix.float()
        scales = wide.abs().amax(1, keepdim=True).clamp_(min=1e-30) / LARGEST
        self._weights = (wide / scales).round_().to(torch.int8)
        self._scales = scales[:, 0].bfloat16()
        self.max_inputs = MAX_ROWS * matrix.shape[1]

    @staticmethod
    def takes(matrix: Tensor) -> bool:
        has_kernel = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        return has_kernel and matrix.is_cpu and matrix.shape[1] % VECTOR == 0

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """`rows` [..., in] give [..., out] in their own dtype, by way of bfloat16."""
        if rows.ndim != 2 or rows.dtype != torch.bfloat16:
            product = self.multiply(rows.flatten(0, -2).bfloat16(), bias)
            return product.unflatten(0, rows.shape[:-1]).to(rows.dtype)
        product = torch._weight_int8pack_mm(rows.contiguous(), self._weights, self._scales)
        return product if bias is None else product.add_(bias)
