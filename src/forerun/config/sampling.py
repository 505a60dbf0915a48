"""Per-request sampling options."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_SAMPLES = 16_384
MAX_LOGPROBS = 32
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_PHRASES, MAX_PHRASE_LENGTH = 1024, 1024
# Far past any effect on the outcome, and small enough that no logit overflows float32.
MAX_BIAS, MAX_PENALTY = 1e30, 1e6

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Phrase = Annotated[str, Field(min_length=1, max_length=MAX_PHRASE_LENGTH)]
Bias = Annotated[float, Field(le=MAX_BIAS, allow_inf_nan=True)]


class SamplingParams(BaseModel):
    """How one request draws its tokens and when it ends. The meanings are vLLM's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    """How many samples to draw. The host makes each a request, with the seeds from `seed` up."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=-1)
    """0 or -1 keeps every token."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """None or -1 takes a fresh seed when the request is admitted."""

    max_tokens: int | None = Field(default=None, ge=1)
    """None runs to a stop or to the context limit."""
    min_tokens: int = Field(default=0, ge=0, lt=2**30)
    """Stop tokens can't be drawn, and stop strings don't count, before this many new tokens."""
    stop: tuple[Phrase, ...] = Field(default=(), max_length=MAX_PHRASES)
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    """Whether the host leaves special tokens out of the text."""

    repetition_penalty: float = Field(default=1.0, ge=1 / MAX_PENALTY, le=MAX_PENALTY)
    """Counts the prompt and the output. The next two count the output only."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, Bias] | None = Field(default=None, max_length=MAX_LOGIT_BIASES)
    """-inf bans a token."""
    bad_words: tuple[Phrase, ...] = Field(default=(), max_length=MAX_PHRASES)
    """The host bans the token that would complete one, with or without a leading space."""
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """Report each emitted token's log-probability, and those of this many top tokens."""

    json_schema: dict[str, Any] | None = None
    """The output must be JSON that fits this schema. The host enforces it, with a bitmask."""

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_sequence(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, str) else value

    @field_validator("seed")
    @classmethod
    def _unset_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @field_validator("json_schema", mode="before")
    @classmethod
    def _parse_schema(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        if self.n > 1 and not self.temperature:
            raise ValueError(f"n={self.n} needs a temperature above 0, or all samples are alike")
        return self
