"""Looking a pass's cosines and sines up, where transformers takes ten kernels to compute them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from forerun.models.internals import has_same_code
from forerun.models.packing import is_unaltered

# 128 MiB in 16 bits, for heads of 128. A model with more positions computes them in each pass.
MAX_TABLE_POSITIONS = 2**18
# The other kinds change their frequencies with the length.
_STATIC_KINDS = ("default", "linear", "llama3", "yarn")


class RotaryTable(nn.Module):
    """What a rotary embedding runs in place of its `forward`."""

    def __init__(self, rotary: Any, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._compute, self._size = rotary.forward, size
        self._like = rotary.inv_freq.new_empty(0, dtype=dtype)
        self._table = self._whole()

    def refresh(self) -> None:
        self._table.copy_(self._whole())

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """The cosines and sines [1, T, head size] of `position_ids` [1, T], in the dtype of `x`."""
        if x.dtype != self._table.dtype:  # a drafter that is being trained
            return self._compute(x, position_ids)
        return self._table[:, position_ids].unbind()

    def _whole(self) -> Tensor:
        positions = torch.arange(self._size, device=self._like.device)
        return torch.cat(self._compute(self._like, positions[None]))


def tabulate(rotary: Any, size: int, dtype: torch.dtype) -> None:
    """Gives a table of that many positions to a rotary embedding that is like Llama's."""
    if (
        has_same_code(rotary, LlamaRotaryEmbedding)
        and is_unaltered(rotary)
        and rotary.rope_type in _STATIC_KINDS
        and size <= MAX_TABLE_POSITIONS
    ):
        rotary.table = RotaryTable(rotary, size, dtype)
        rotary.forward = rotary.table.forward


def with_table(rotary: Any, other: Any) -> Any:
    """`other`, if that has a table and rotates alike. Otherwise `rotary`."""
    is_alike = (
        isinstance(getattr(other, "table", None), RotaryTable)
        and rotary.rope_type in _STATIC_KINDS
        and rotary.attention_scaling == other.attention_scaling
        and torch.equal(rotary.inv_freq, other.inv_freq)
    )
    return other if is_alike else rotary
