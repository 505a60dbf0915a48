"""A drafter's head, borrowed from the target."""

from typing import Any

from torch import Tensor, nn

from forerun.models.packing import linear_of


class HeadRows(nn.Module):
    """A copy of some rows of the target's head."""

    def __init__(self, head: Any, token_ids: Tensor) -> None:
        super().__init__()
        self._originals = [each for each in (head.weight, head.bias) if each is not None]
        self._token_ids = token_ids
        self.linear = linear_of(*(original[token_ids] for original in self._originals))
        self.weight = self.linear.weight

    def refresh(self) -> None:
        for rows, original in zip(self.linear.parameters(), self._originals, strict=True):
            rows.copy_(original[self._token_ids])

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden)
