"""A request as the engine tracks it, and the rules by which it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from forerun.config import SamplingParams
from forerun.engine.results import FinishReason, Generation, TokenLogprobs
from forerun.engine.text import TextStream

TokenMask = Callable[[Sequence[int]], Tensor | None]
"""Maps new tokens to those that may follow: [ceil(V / 32)] int32 bits, or None for any."""


@dataclass(eq=False)
class Request:
    """One submitted prompt. The fields from `slot` on hold only while it runs.

    Attributes:
        tokens: The prompt and then the output.
        params: With the seed settled, so that a preempted request resumes its own draws.
        stop_tokens: The request's and, unless it ignores them, the model's.
        max_tokens: Its own limit or the context's, whichever comes first.
        cached: How many of its tokens the target's cache holds.
        decoding: Whether prefill is over.
        waiting_drafts: How many drafts wait for it in the request table.
        backlog: How many of its latest steps the drafter sat out.
        page_keys: The prefix-cache keys of its first pages.
    """

    result: Generation
    tokens: list[int]
    params: SamplingParams
    stop_tokens: frozenset[int]
    max_tokens: int
    text: TextStream | None
    token_mask: TokenMask | None = None
    slot: int = -1
    cached: int = 0
    decoding: bool = False
    waiting_drafts: int = 0
    backlog: int = 0
    page_keys: list[bytes] = field(default_factory=list)

    def begin(self, slot: int, cached: int, page_keys: list[bytes]) -> None:
        self.slot, self.cached, self.page_keys = slot, cached, page_keys
        if not self.result.token_ids:
            self.result.stats.cached_prompt_tokens = cached
        self.decoding, self.waiting_drafts, self.backlog = False, 0, 0

    def extend(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs] = ()) -> int:
        """Appends tokens up to the first that ends the request, and returns how many."""
        result = self.result
        for index, token in enumerate(tokens):
            self.tokens.append(token)
            result.token_ids.append(token)
            if result.logprobs is not None:
                result.logprobs.append(logprobs[index])
            may_stop = len(result.token_ids) > self.params.min_tokens
            is_stop_token = may_stop and token in self.stop_tokens
            if self.text and not is_stop_token:
                result.text += self.text.push(token, may_stop)
            if is_stop_token or (self.text and self.text.stopped):
                self.finish("stop")
            elif len(result.token_ids) == self.max_tokens:
                self.finish("length")
            if result.finish_reason:
                return index + 1
        return len(tokens)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if self.text:
            self.result.text += self.text.flush()
        self.result.finish_reason, self.result.error = reason, error
