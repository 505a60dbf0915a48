"""Per-request sampling options."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_LOGPROBS = 32
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256

TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class SamplingParams(BaseModel):
    """How one request draws its tokens and when it ends. The meanings are vLLM's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=-1)
    """0 or -1 keeps every token."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """None takes a fresh seed when the request is admitted."""

    max_tokens: int | None = Field(default=None, ge=1)
    """None runs to a stop or to the context limit."""
    min_tokens: int = Field(default=0, ge=0)
    """Stop tokens can't be drawn, and stop strings don't count, before this many new tokens."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False

    repetition_penalty: float = Field(default=1.0, gt=0)
    """Counts the prompt and the output. The next two count the output only."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, float] | None = Field(default=None, max_length=MAX_LOGIT_BIASES)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """Report each emitted token's log-probability, and those of this many top tokens."""

    json_schema: dict[str, Any] | None = None
    """The output must be JSON that fits this schema. The host enforces it, with a bitmask."""

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_sequence(cls, value: Any) -> Any:
        if value is None:
            return ()
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        return self
