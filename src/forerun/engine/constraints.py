"""What limits a request's next token: a grammar, the caller's mask, bad words."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bits = NDArray[np.int32]
"""[ceil(V / 32)], with bit `t % 32` of word `t // 32` set if token `t` is allowed."""

TokenMask = Callable[[Sequence[int]], Tensor | None]
"""Maps new tokens to those that may follow: [ceil(V / 32)] int32 bits, or None for any."""

Constraint = Callable[[Sequence[int], Sequence[int]], Bits | None]
"""The same for the output, which only grows from call to call, and some drafts after it."""


def words_for(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def allows(bits: Bits, token: int) -> bool:
    return 0 <= token < 32 * len(bits) and bool(int(bits[token // 32]) >> token % 32 & 1)


def _forbid(bits: Bits, tokens: Iterable[int]) -> None:
    words = bits.view(np.uint32)
    for token in tokens:
        words[token // 32] &= ~np.uint32(1 << token % 32)


def callers_constraint(token_mask: TokenMask, vocab_size: int) -> Constraint:
    words = words_for(vocab_size)

    def constraint(output: Sequence[int], drafts: Sequence[int]) -> Bits | None:
        try:
            bits = token_mask([*output, *drafts])
            if bits is not None and (bits.dtype != torch.int32 or bits.numel() != words):
                raise ValueError(f"it must give {words} int32 words")
            return None if bits is None else bits.flatten().numpy(force=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(f"token_mask failed: {error!r}") from error

    return constraint


class BannedSequences:
    """Finds the tokens that would complete one of some sequences."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in sequences:
            self._last_tokens[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._last_tokens}

    def after(self, output: Sequence[int], drafts: Sequence[int]) -> list[int]:
        recent = (*output[max(0, len(output) - max(self._lengths, default=0)) :], *drafts)
        starts = [recent[len(recent) - size :] for size in self._lengths if size <= len(recent)]
        return [token for start in starts for token in self._last_tokens.get(start, ())]


@dataclass(frozen=True)
class RequestMask:
    """All that limits one request.

    It holds back the stop tokens for `min_tokens` in place of the sampler, which can't know when
    a grammar is complete and leaves nothing else.
    """

    vocab_size: int
    constraint: Constraint | None
    banned: BannedSequences
    stop_tokens: Collection[int]
    min_tokens: int

    def fill(self, bits: Bits, output: Sequence[int], drafts: Sequence[int]) -> None:
        """Clears from `bits` what may not follow. A constraint that fails raises ValueError."""
        if self.constraint and (allowed := self.constraint(output, drafts)) is not None:
            bits &= allowed
        _forbid(bits, self.banned.after(output, drafts))
        if len(output) + len(drafts) < self.min_tokens:
            others = bits.copy()
            _forbid(others, [*self.stop_tokens, *range(self.vocab_size, 32 * len(bits))])
            if others.any():
                bits[:] = others
