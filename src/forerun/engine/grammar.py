"""JSON-schema output, through llguidance."""

from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.request import TokenMask

# Unbounded whitespace lets a small model stall for ever.
WHITESPACE = r"[ \n\t]{1,20}"


class Grammars:
    """Compiles schemas against one tokenizer.

    Attributes:
        end_tokens: What a mask allows once the value is complete.
    """

    def __init__(self, tokenizer: Any, target: Target) -> None:
        self.end_tokens = target.eos_token_ids or (tokenizer.eos_token_id,)
        if None in self.end_tokens:
            raise ValueError("json_schema needs a model with an end-of-sequence token")
        self._tokenizer = from_tokenizer(tokenizer, target.vocab_size, list(self.end_tokens))

    def json_mask(self, schema: dict[str, Any]) -> TokenMask:
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": WHITESPACE})
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"json_schema can't be used: {matcher.get_error().splitlines()[0]}")
        return _MatcherMask(matcher)


class _MatcherMask:
    """Moves one matcher from node to node of the drafts, by way of their common ancestor."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed: list[int] = []

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        tokens = list(tokens)
        shared = min(len(tokens), len(self._consumed))
        while tokens[:shared] != self._consumed[:shared]:
            shared -= 1
        self._matcher.rollback(len(self._consumed) - shared)
        self._matcher.consume_tokens(tokens[shared:])
        self._consumed = tokens
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error().splitlines()[0])
        return torch.frombuffer(bytearray(bits), dtype=torch.int32)
