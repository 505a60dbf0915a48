"""JSON-schema output, through llguidance."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from forerun.engine.constraints import Bits, Constraint, words_for
from forerun.engine.schemas import schema_text

# Unbounded whitespace lets a small model stall for ever.
WHITESPACE = r"[ \n\t]{1,20}"
CACHED_SCHEMAS = 32


class Grammars:
    """Compiles schemas against one tokenizer. Once a value is complete, only `end_tokens` fit."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Sequence[int]) -> None:
        if not end_tokens:
            raise ValueError("json_schema needs a model with an end-of-sequence token")
        self._words = words_for(vocab_size)
        # A model may pad its vocabulary, or lack its tokenizer's last tokens.
        tokens = from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), list(end_tokens))
        self._compile = lru_cache(CACHED_SCHEMAS)(partial(_compile, tokens))

    def json_constraint(self, schema: dict[str, Any]) -> Constraint:
        return _Matcher(self._compile(schema_text(schema)), self._words)


def _compile(tokens: LLTokenizer, schema: str) -> LLMatcher:
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": WHITESPACE})
    matcher = LLMatcher(tokens, grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(f"json_schema can't be used: {matcher.get_error().splitlines()[0]}")
    return matcher


class _Matcher:
    """Moves one matcher from node to node, so that a node costs one token, whatever came before."""

    def __init__(self, start: LLMatcher, words: int) -> None:
        self._start, self._words = start, words
        # What the matcher has consumed: how much of the output, and then which drafts. It is None
        # before the first move and during each, so that an interrupted one is never built on.
        self._place: tuple[int, Sequence[int]] | None = None

    def __call__(self, output: Sequence[int], drafts: Sequence[int]) -> Bits:
        place, self._place = self._place, None
        if place is None:
            self._matcher, place = self._start.deep_copy(), (0, ())
        known, consumed = place
        wanted, shared = [*output[known:], *drafts], 0
        while shared < min(len(wanted), len(consumed)) and wanted[shared] == consumed[shared]:
            shared += 1
        self._matcher.rollback(len(consumed) - shared)
        self._matcher.consume_tokens(wanted[shared:])
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(f"json_schema failed: {self._matcher.get_error().splitlines()[0]}")
        self._place = len(output), drafts
        # llguidance has a spare bit after the vocabulary, which may take a word of its own.
        return np.frombuffer(bits, np.int32, self._words)
