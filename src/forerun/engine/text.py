"""Turning tokens into text as they come, and finding stop strings in it."""

from collections.abc import Sequence
from typing import Any

# A character has at most four bytes; output that is still broken after more is passed on as it is.
MAX_HELD_TOKENS = 8


class TextStream:
    """Decodes only a few tokens per call, and holds back what later tokens may change."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self.stopped = False
        # A token's text can depend on the one before it, such as for a leading space.
        self._context = [] if "\ufffd" in self._decode(prompt[-1:]) else list(prompt[-1:])
        self._held_tokens: list[int] = []
        self._held_text = ""

    def push(self, token: int, may_stop: bool) -> str:
        """Returns the text that is now final. If a stop string has ended, sets `stopped`."""
        self._held_tokens.append(token)
        new = self._held_tokens_text()
        text = self._held_text + new
        if may_stop:
            # A match must reach into the new text, or it has been passed over already.
            found = [text.find(s, max(0, len(self._held_text) - len(s) + 1)) for s in self._stops]
            if hits := [index for index in found if index >= 0]:
                self.stopped = True
                self._held_tokens, self._held_text = [], ""
                return text[: min(hits)]
        if new.endswith("\ufffd") and len(self._held_tokens) < MAX_HELD_TOKENS:
            return ""
        self._context, self._held_tokens = self._held_tokens if new else self._context, []
        safe = max(0, len(text) - max(map(len, self._stops), default=1) + 1)
        self._held_text = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns all that was held back."""
        return self._held_text + self._held_tokens_text()

    def _held_tokens_text(self) -> str:
        return self._decode(self._context + self._held_tokens)[len(self._decode(self._context)) :]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
