"""A request as the engine tracks it, and the rules by which it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.config import SamplingParams
from forerun.engine.constraints import RequestMask
from forerun.engine.results import FinishReason, Generation, TokenLogprobs
from forerun.engine.text import TextStream


@dataclass(eq=False)
class Request:
    """One submitted prompt.

    Attributes:
        tokens: The prompt and then the output.
        params: The sampler's share of the options. The seed is settled, so that a preempted
            request resumes its own draws.
        stop_tokens: The request's and, unless it ignores them, the model's.
        max_tokens: Its own limit or the context's, whichever comes first.
        on_finish: Called when it has ended; after an interrupt, perhaps twice.
    """

    result: Generation
    tokens: list[int]
    params: SamplingParams
    stop_tokens: frozenset[int]
    min_tokens: int
    max_tokens: int
    text: TextStream | None
    token_mask: RequestMask | None = None
    on_finish: Callable[[], object] = lambda: None
    _ending: tuple[FinishReason, str | None] | None = None

    def extend(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs] = ()) -> int:
        """Appends tokens up to the first that ends the request, and returns how many."""
        result = self.result
        for index, token in enumerate(tokens):
            self.tokens.append(token)
            if result.logprobs is not None:
                result.logprobs.append(logprobs[index])
            # From here on the token counts: `recover` mends all else to agree with this list.
            result.token_ids.append(token)
            if reason := self._read(token, len(result.token_ids), result.text_pieces):
                self.finish(reason)
                return index + 1
        return len(tokens)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        self._ending = reason, error
        if self.text:
            self.result.text_pieces.append(self.text.rest())
        # Last, as other threads take it to mean that the result is whole.
        self.result.error, self.result.finish_reason = error, reason
        self.on_finish()

    def recover(self) -> None:
        """Completes an `extend` or a `finish` that was interrupted."""
        result = self.result
        if result.finish_reason:
            self.on_finish()
            return
        self.tokens[:] = result.prompt_token_ids + result.token_ids
        if result.logprobs is not None:
            del result.logprobs[len(result.token_ids) :]
        if self.text:
            self.text.reset()
        pieces, reason = [""], None
        for count, token in enumerate(result.token_ids, 1):
            reason = self._read(token, count, pieces)
        result.text_pieces = pieces
        if reason:
            self.finish(reason)
        elif self._ending:
            self.finish(*self._ending)

    def _read(self, token: int, count: int, pieces: list[str]) -> FinishReason | None:
        """Adds the text of the `count`th new token to `pieces`, and says if it ends the request."""
        may_stop = count > self.min_tokens
        # A mask lets a stop token come early only if it allows nothing else.
        if token in self.stop_tokens and (may_stop or self.token_mask):
            return "stop"
        if self.text:
            pieces.append(self.text.push(token, may_stop))
            if self.text.stopped:
                return "stop"
        return "length" if count >= self.max_tokens else None
