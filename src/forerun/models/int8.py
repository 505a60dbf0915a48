"""Matrices in int8 on a CPU, for a model that only drafts and so can't change the output."""

import torch
from torch import Tensor

# Up to this many rows, reading the weights takes longer than widening them for every row.
FEW_ROWS = 4
# The kernel for few rows reads whole vectors of this many weights.
VECTOR = 16
LARGEST = 127
# oneDNN's fast kernel takes only unsigned rows, so this is added to them and taken off the result.
OFFSET = 128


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
        # Without AVX-512 VNNI, sums of 8-bit products can saturate.
        has_kernels = torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()
        return has_kernels and matrix.is_cpu and matrix.shape[1] % VECTOR == 0

    def write(self, matrix: Tensor) -> None:
        wide = matrix.float()
        scales = _peaks(wide) / LARGEST
        self._weights, self._scales = (wide / scales).round_().to(torch.int8), scales[:, 0]
        self._short_scales = self._scales.bfloat16()
        unit = self._scales / LARGEST
        self._packed = (
            torch.ops.onednn.qlinear_prepack(self._weights, None),
            unit,
            torch.zeros_like(unit, dtype=torch.long),
            -OFFSET * self._weights.sum(1) * unit,
        )
        self._offset = torch.full((1,), OFFSET + 0.5, dtype=torch.float32, device="cpu")

    def read(self) -> Tensor:
        return (self._weights * self._scales[:, None]).to(self._dtype)

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """`rows` [..., in] give [..., out], in their own dtype."""
        if rows.ndim != 2:
            return self.multiply(rows.flatten(0, -2), bias).unflatten(0, rows.shape[:-1])
        if rows.dtype != torch.bfloat16:
            return self.multiply(rows.bfloat16(), bias).to(rows.dtype)
        if rows.shape[0] <= FEW_ROWS:
            product = torch._weight_int8pack_mm(
                rows.contiguous(), self._weights, self._short_scales
            )
        else:
            peaks = _peaks(rows)
            rounded = torch.addcdiv(self._offset, rows, peaks, value=LARGEST).to(torch.uint8)
            product = torch.ops.onednn.qlinear_pointwise.default(
                rounded, 1.0, 0, *self._packed, 1.0, 0, torch.bfloat16, "none", [], ""
            ).mul_(peaks)
        return product if bias is None else product.add_(bias)


def _peaks(rows: Tensor) -> Tensor:
    """[R, 1], the largest magnitude in each of `rows` [R, D]. It is above 0."""
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-30)
