"""Matrices in int8 on a CPU, for a model that only drafts and so can't change the output."""

import torch
from torch import Tensor

# Up to this many rows, reading the weights takes longer than widening them for every row.
FEW_ROWS = 4
# The kernel for few rows reads whole vectors of this many weights.
VECTOR = 16
LARGEST = 127


class Int8Matrix:
    """An [out, in] matrix with a scale for each output. torch has only private operators for it.

    Few rows are multiplied in bfloat16. More are rounded to int8 too, each by its own scale, and
    meet a second copy of the weights in oneDNN's layout.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._dtype = matrix.dtype
        self.write(matrix)

    @staticmethod
    def takes(matrix: Tensor) -> bool:
        return (
            matrix.is_cpu
            and matrix.shape[1] % VECTOR == 0
            and torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        )

    def write(self, matrix: Tensor) -> None:
        self._weights, scales = _rounded(matrix)
        self._scales = scales.flatten()
        self._short_scales = self._scales.bfloat16()
        self._packed = torch.ops.onednn.qlinear_prepack(self._weights, None)
        self._zero_points = torch.zeros_like(self._scales, dtype=torch.long)

    def read(self) -> Tensor:
        return (self._weights * self._scales[:, None]).to(self._dtype)

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """`rows` [..., in] give [..., out], in their own dtype."""
        if rows.ndim != 2:
            return self.multiply(rows.flatten(0, -2), bias).unflatten(0, rows.shape[:-1])
        if rows.shape[0] <= FEW_ROWS:
            short = rows.bfloat16().contiguous()
            product = torch._weight_int8pack_mm(short, self._weights, self._short_scales)
        else:
            rounded, scales = _rounded(rows)
            weights = self._packed, self._scales, self._zero_points
            product = torch.ops.onednn.qlinear_pointwise.default(
                rounded, 1.0, 0, *weights, None, 1.0, 0, torch.float32, "none", [], ""
            ).mul_(scales)
        return (product if bias is None else product.add_(bias)).to(rows.dtype)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`rows` [R, D] in int8, and the float32 scales [R, 1] that bring them back."""
    wide = rows.to(torch.float32, copy=True)
    scales = wide.abs().amax(1, keepdim=True).div_(LARGEST).clamp_(min=1e-30)
    return wide.div_(scales).round_().to(torch.int8), scales
