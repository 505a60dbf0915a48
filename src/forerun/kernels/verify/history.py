"""The token history that the penalties read."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

IN_PROMPT = 1
ONE_OUTPUT = 2

TokenIds = Sequence[int] | Tensor


class TokenCounts:
    """Which tokens each slot's prompt holds, and how often its output holds each.

    Attributes:
        counts: [slots, V] int32: `ONE_OUTPUT` for each time in the output, plus `IN_PROMPT`.
    """

    def __init__(self, num_slots: int, vocab_size: int, device: torch.device | str = "cpu") -> None:
        self.counts = torch.zeros(num_slots, vocab_size, dtype=torch.int32, device=device)

    @classmethod
    def from_tokens(
        cls,
        prompts: Sequence[TokenIds],
        outputs: Sequence[TokenIds] | None = None,
        *,
        vocab_size: int,
        device: torch.device | str = "cpu",
    ) -> Self:
        """A history whose slot `i` holds `prompts[i]` and `outputs[i]`."""
        history = cls(len(prompts), vocab_size, device)
        for slot, request in enumerate(zip(prompts, outputs or [()] * len(prompts), strict=True)):
            history.reset(slot, *request)
        return history

    def reset(self, slot: int, prompt_ids: TokenIds, output_ids: TokenIds = ()) -> None:
        """Gives `slot` to a request that is starting, or resuming after `output_ids`."""
        prompt, output = self._checked(prompt_ids), self._checked(output_ids)
        row = self.counts[slot].zero_()
        row.index_fill_(0, prompt, IN_PROMPT)
        row.index_add_(0, output, torch.full_like(output, ONE_OUTPUT, dtype=torch.int32))

    def stage(self, slots: Tensor, tokens: Tensor, lengths: Tensor) -> Callable[[], None]:
        """Prepares to count emitted tokens. The returned write allocates nothing.

        Args:
            slots: [B].
            tokens: [B, T], padded with -1.
            lengths: [B], how many of each request's tokens count. May be 0.
        """
        vocab_size = self.counts.shape[1]
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        counted = (columns < lengths[:, None]) & (tokens >= 0) & (tokens < vocab_size)
        indices = (slots.long()[:, None] * vocab_size + tokens * counted).flatten()
        increments = (counted.int() * ONE_OUTPUT).flatten()
        counts = self.counts.view(-1)

        def write() -> None:
            counts.scatter_add_(0, indices, increments)

        return write

    def add(self, slots: Tensor, tokens: Tensor, lengths: Tensor) -> None:
        """Counts emitted tokens at once. See `stage`."""
        self.stage(slots, tokens, lengths)()

    def _checked(self, token_ids: TokenIds) -> Tensor:
        vocab_size = self.counts.shape[1]
        if not isinstance(token_ids, Tensor):
            for token in token_ids:
                if not 0 <= token < vocab_size:
                    raise ValueError(f"token id {token} is outside a vocabulary of {vocab_size}")
        return torch.as_tensor(token_ids, dtype=torch.int64, device=self.counts.device)
