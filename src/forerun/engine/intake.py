"""From a caller's prompt and options to requests. All that a step would fail on is refused here."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from forerun.checkpoints.target import Target
from forerun.config import SamplingParams
from forerun.config.sampling import MAX_LOGIT_BIASES
from forerun.engine.constraints import (
    BannedSequences,
    Constraint,
    RequestMask,
    TokenMask,
    callers_constraint,
)
from forerun.engine.prompts import encode_text
from forerun.engine.request import Request
from forerun.engine.results import Generation
from forerun.engine.text import TextStream, Vocabulary
from forerun.host import RequestTable
from forerun.kernels.verify.batch import MAX_EOS_TOKENS

if TYPE_CHECKING:
    from forerun.engine.grammar import Grammars

# The keys of a generation config that vLLM takes. Like it, we don't look at `do_sample`.
_CONFIG_DEFAULTS = {
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}


class Intake:
    """Changes nothing in the engine, so any thread may use it at any time.

    Attributes:
        eos_token_ids: The generation config's, the model config's and the tokenizer's.
    """

    def __init__(self, target: Target, tokenizer: Any, table: RequestTable) -> None:
        self._target, self._tokenizer, self._table = target, tokenizer, table
        self._vocabulary = None if tokenizer is None else Vocabulary(tokenizer)
        named = [*target.eos_token_ids]
        for source in (target.model.config, target.config, tokenizer):
            eos = getattr(source, "eos_token_id", None)
            named += [eos] if isinstance(eos, int) else eos or ()
        self.eos_token_ids = tuple(dict.fromkeys(self._in_vocabulary(named)))
        if len(self.eos_token_ids) > MAX_EOS_TOKENS:
            raise ValueError(f"the model has more than {MAX_EOS_TOKENS} end-of-sequence tokens")

    @property
    def default_params(self) -> SamplingParams:
        config = self._target.model.generation_config
        values = {key: getattr(config, key, None) for key in _CONFIG_DEFAULTS}
        values["max_tokens"] = values.pop("max_new_tokens")
        try:
            return SamplingParams(**{key: one for key, one in values.items() if one is not None})
        except ValueError as error:
            raise ValueError(
                f"pass SamplingParams, as the model's generation config can't be used: {error}"
            ) from None

    def checked(self, params: SamplingParams | None) -> SamplingParams:
        if params is None:
            return self.default_params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be SamplingParams, not {type(params).__name__}")
        # `model_copy` validates nothing, and the caller may go on to change `logit_bias`.
        return type(params)(**vars(params))

    def requests(
        self, prompt: str | list[int], params: SamplingParams, token_mask: TokenMask | None
    ) -> list[Request]:
        """One for each of the `n` samples. `params` must be `checked`."""
        if isinstance(prompt, str):
            prompt = encode_text(self.require_tokenizer("a text prompt"), prompt)
        if params.stop:
            self.require_tokenizer("a stop string")
        stops = params.stop_token_ids
        if not params.ignore_eos or params.json_schema is not None:
            stops += self.eos_token_ids
        biases, banned = self._bans(params)
        is_masked = bool(banned) or token_mask is not None or params.json_schema is not None
        sampler_options = {
            "n": 1,
            "bad_words": (),
            "logit_bias": biases,
            "stop_token_ids": stops,
            "ignore_eos": True,
            "min_tokens": 0 if is_masked else params.min_tokens,
        }
        sampled = params.model_copy(update=sampler_options)
        self._table.check(prompt, sampled)
        seed = self._table.seeded(params).seed
        assert seed is not None
        room, sequences = self._table.max_seq_len - len(prompt), BannedSequences(banned)

        def mask() -> RequestMask:
            constraint = self._constraint(params, token_mask)
            return RequestMask(
                self._table.vocab_size, constraint, sequences, stops, params.min_tokens
            )

        return [
            Request(
                Generation(
                    prompt[:], logprobs=None if params.logprobs is None else [], index=index
                ),
                tokens=prompt[:],
                params=sampled.model_copy(update={"seed": (seed + index) % 2**64}),
                stop_tokens=frozenset(stops),
                min_tokens=params.min_tokens,
                max_tokens=min(params.max_tokens or room, room),
                text=self._text(prompt, params),
                token_mask=mask() if is_masked else None,
            )
            for index in range(params.n)
        ]

    def require_tokenizer(self, purpose: str) -> Any:
        if self._tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer: pass tokenizer= to LLM")
        return self._tokenizer

    def _text(self, prompt: list[int], params: SamplingParams) -> TextStream | None:
        if self._vocabulary is None:
            return None
        return TextStream(self._vocabulary, prompt, params.stop, params.skip_special_tokens)

    def _bans(self, params: SamplingParams) -> tuple[dict[int, float] | None, list[list[int]]]:
        """`logit_bias` with the bad words of one token, which then need no mask; and the rest."""
        sequences = []
        for word in params.bad_words:
            tokenizer, bare = self.require_tokenizer("bad_words"), word.lstrip()
            for text in (bare, f" {bare}") if bare else (word,):
                if not (tokens := tokenizer.encode(text, add_special_tokens=False)):
                    raise ValueError(f"the bad word {word!r} has no tokens")
                if tokens == self._in_vocabulary(tokens):
                    sequences.append(tokens)
        singles = {tokens[0]: -math.inf for tokens in sequences if len(tokens) == 1}
        biases = (params.logit_bias or {}) | singles
        if not singles or len(biases) > MAX_LOGIT_BIASES:
            return params.logit_bias, sequences
        return biases, [tokens for tokens in sequences if len(tokens) > 1]

    def _constraint(
        self, params: SamplingParams, token_mask: TokenMask | None
    ) -> Constraint | None:
        if params.json_schema is None:
            size = self._table.vocab_size
            return None if token_mask is None else callers_constraint(token_mask, size)
        if token_mask is not None:
            raise ValueError("a request can have a json_schema or a token_mask, not both")
        return self._grammars.json_constraint(params.json_schema)

    @cached_property
    def _grammars(self) -> "Grammars":
        try:
            from forerun.engine.grammar import Grammars
        except ModuleNotFoundError as error:
            raise ImportError(f"json_schema needs the [json] extra: {error}") from error
        tokenizer = self.require_tokenizer("json_schema")
        return Grammars(tokenizer, self._table.vocab_size, self.eos_token_ids)

    def _in_vocabulary(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self._table.vocab_size]
