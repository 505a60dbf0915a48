"""Turning tokens into text as they come, and finding stop strings in it."""

import re
from collections.abc import Sequence
from itertools import chain, takewhile
from operator import eq
from typing import Any

from tokenizers.decoders import DecodeStream

# What an unfinished character decodes to.
REPLACEMENT = "\ufffd"
# A token's text depends on those before it: for a leading space, or a character's first bytes.
CONTEXT_TOKENS = 8
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# No decoded text has a lone surrogate, so these can stand for special tokens.
_MARKS = range(0xD800, 0xE000)
_WITHOUT_MARKS = dict.fromkeys(_MARKS)


class Vocabulary:
    """What decoding needs of a transformers tokenizer, looked up once.

    Attributes:
        backend: Its `tokenizers.Tokenizer`. One that is written in Python has none.
        special: The text of each token that `skip_special_tokens` leaves out.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        if self.backend is None:
            self._size = len(tokenizer)
            ids = tokenizer.all_special_ids
            self.special = dict(zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True))
        else:
            added = self.backend.get_added_tokens_decoder()
            self.special = {token: one.content for token, one in added.items() if one.special}

    def piece(self, token: int) -> str | None:
        """None for the ids with which a model pads its vocabulary."""
        if self.backend is not None:
            return self.backend.id_to_token(token)
        return self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None

    def is_byte(self, token: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self.piece(token) or "") is not None

    def decode(self, tokens: list[int]) -> str:
        if self.backend is not None:
            return self.backend.decode(tokens, skip_special_tokens=False)
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class Detokenizer:
    """Gives each part of the decoding of prompt and output once no later token can change it."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool) -> None:
        self._vocabulary, self._skip_special = vocabulary, skip_special
        self._stream = DecodeStream(skip_special_tokens=False)
        # The tokens whose text came last, those whose text is to come, and how many of the latter
        # the stream has seen.
        self._context: list[int] = []
        self._held: list[int] = []
        self._streamed = 0
        # What `drain` has given of the held tokens' text.
        self._drained = ""
        tail: list[int] = []
        for token in filter(self._has_text, reversed(prompt)):
            tail.append(token)
            if len(tail) >= CONTEXT_TOKENS and not vocabulary.is_byte(token):
                break
        for token in reversed(tail):
            self.push(token)
        self.drain()

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        if not self._has_text(token):
            return ""
        self._held.append(token)
        # A run of byte-fallback tokens decodes as a whole: one bad byte spoils those before it.
        if self._vocabulary.is_byte(token):
            return ""
        if (backend := self._vocabulary.backend) is not None:
            text = self._stream.step(backend, self._held[self._streamed :])
            self._streamed = len(self._held)
        elif (text := self._held_text()).endswith(REPLACEMENT):
            return ""
        if not text:
            return ""
        text = self._undrained(text)
        self._context, self._held, self._streamed, self._drained = self._held, [], 0, ""
        return text

    def pending(self) -> str:
        """The rest of the text, if no token follows."""
        return self._undrained(self._held_text())

    def drain(self) -> str:
        """Gives `pending` now, and not again."""
        text, self._drained = self.pending(), self._held_text()
        return text

    def _has_text(self, token: int) -> bool:
        is_skipped = self._skip_special and token in self._vocabulary.special
        return not is_skipped and self._vocabulary.piece(token) is not None

    def _held_text(self) -> str:
        if not self._held:
            return ""
        decode = self._vocabulary.decode
        return decode(self._context + self._held)[len(decode(self._context)) :]

    def _undrained(self, text: str) -> str:
        # Where they differ, a broken character has been completed since.
        same = takewhile(bool, map(eq, self._drained, text))
        return text[sum(same) :]


class TextStream:
    """One request's text. It holds back what may be the start of a stop string.

    Attributes:
        stopped: Whether a stop string has ended.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._new_detokenizer = lambda: Detokenizer(vocabulary, prompt, skip_special_tokens)
        # A special token that a stop string names is searched as a mark, which is never shown.
        skipped = vocabulary.special if stops and skip_special_tokens else {}
        named = [token for token, text in skipped.items() if any(text in stop for stop in stops)]
        named.sort(key=lambda token: -len(skipped[token]))
        self._marks = dict(zip(named, map(chr, _MARKS), strict=False))
        marked = list(stops)
        for token, mark in self._marks.items():
            marked = [stop.replace(skipped[token], mark) for stop in marked]
        self._stops = list(dict.fromkeys(chain(stops, marked)))
        self._reach = max(map(len, stops), default=1) - 1
        self.reset()

    def reset(self) -> None:
        """Goes back to the end of the prompt."""
        self._detokenizer = self._new_detokenizer()
        self.stopped = False
        self._held = ""
        # How much of the held and the pending text has been searched, or came too early to count.
        self._searched = 0

    def push(self, token: int, may_stop: bool) -> str:
        """Returns the text that is now final."""
        if token in self._marks:
            text = self._held + self._detokenizer.drain() + self._marks[token]
        else:
            text = self._held + self._detokenizer.push(token)
        if not self._stops:
            return text
        whole = text + self._detokenizer.pending().rstrip(REPLACEMENT)
        if may_stop and (start := self._find_stop(whole)) is not None:
            self.stopped = True
            return whole[:start].translate(_WITHOUT_MARKS)
        safe = max(0, len(text) - self._reach)
        self._held = text[safe:]
        # A run of bytes reads as broken while its last character is unfinished.
        self._searched = max(self._searched, len(whole)) - safe
        return text[:safe].translate(_WITHOUT_MARKS)

    def rest(self) -> str:
        """All that is held back."""
        if self.stopped:
            return ""
        return self._held.translate(_WITHOUT_MARKS) + self._detokenizer.pending()

    def _find_stop(self, text: str) -> int | None:
        """Where the stop string that ends first begins."""
        matches = [
            (start + len(stop), order, start)
            for order, stop in enumerate(self._stops)
            if (start := text.find(stop, max(0, self._searched - len(stop) + 1))) >= 0
        ]
        return min(matches)[2] if matches else None
