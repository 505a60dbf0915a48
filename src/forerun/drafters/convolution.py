"""DFlash 2's short causal convolutions over the rows of a block."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class BlockConvolution(nn.Module):
    """Filters a sublayer's input and its output, with kernels that depend on each input row.

    y[t] = sum over j of (base[j] + dynamic[t, j]) * x[t - j], where rows before the block are zero
    and a dynamic coefficient serves `group_size` neighbouring channels.
    """

    def __init__(self, hidden_size: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        groups = hidden_size // group_size
        self._shape = 2, kernel_size, groups
        self.base_kernel = nn.Parameter(torch.zeros(2, kernel_size, hidden_size))
        self.kernel_projection = nn.Linear(hidden_size, 2 * kernel_size * groups, bias=False)

    def forward(
        self, block_size: int, sublayer: Callable[[Tensor], Tensor], rows: Tensor
    ) -> Tensor:
        """Runs `sublayer` on `rows` [B * block size, hidden size], between the two filters."""
        dynamic = self.kernel_projection(rows).view(-1, block_size, *self._shape, 1)
        before, after = (dynamic + self.base_kernel.view(*self._shape, -1)).flatten(-2).unbind(2)
        return _convolve(sublayer(_convolve(rows, before)), after)


def _convolve(rows: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` is [B, block size, kernel size, hidden size]."""
    blocks = rows.unflatten(0, kernels.shape[:2])
    filtered = blocks * kernels[:, :, 0]
    for lag in range(1, kernels.shape[2]):
        filtered[:, lag:].addcmul_(blocks[:, :-lag], kernels[:, lag:, lag])
    return filtered.flatten(0, 1)
