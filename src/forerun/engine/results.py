"""What the engine hands back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort", "error"]


class TokenLogprobs(NamedTuple):
    """One emitted token's log-probability under the target's raw logits, and the top tokens'."""

    logprob: float
    top: dict[int, float]


@dataclass
class GenerationStats:
    """Counts over decode steps. Prefill is no step, and its token isn't counted.

    Attributes:
        tokens: What the steps emitted, bonus tokens included and nothing after a stop.
        drafted: The drafts that were verified.
        accepted_by_position: At each depth, the number of steps that accepted a draft there.
        cached_prompt_tokens: How much of the prompt the prefix cache supplied.
        preemptions: How often the request gave up its pages to an older one.
    """

    steps: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    cached_prompt_tokens: int = 0
    preemptions: int = 0

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def accepted(self) -> int:
        return sum(self.accepted_by_position)

    @property
    def acceptance_rate(self) -> float:
        """The share of verified drafts that were accepted."""
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """At each depth, the share of all steps that accepted a draft there."""
        return [count / self.steps for count in self.accepted_by_position]

    def record(self, drafted: int, accepted: int, tokens: int) -> None:
        self.add(GenerationStats(1, tokens, drafted, [1] * accepted))

    def add(self, other: "GenerationStats") -> None:
        self.steps += other.steps
        self.tokens += other.tokens
        self.drafted += other.drafted
        self.cached_prompt_tokens += other.cached_prompt_tokens
        self.preemptions += other.preemptions
        pairs = zip_longest(self.accepted_by_position, other.accepted_by_position, fillvalue=0)
        self.accepted_by_position = [ours + theirs for ours, theirs in pairs]

    @classmethod
    def total(cls, parts: Iterable["GenerationStats"]) -> "GenerationStats":
        result = cls()
        for part in parts:
            result.add(part)
        return result


class _JoinedText:
    """A field that joins `text_pieces` when it is read, so that a new token copies no text."""

    def __get__(self, result: "Generation | None", owner: type) -> str:
        return "" if result is None else "".join(result.text_pieces)

    def __set__(self, result: "Generation", text: str) -> None:
        result.text_pieces = [text]


@dataclass(eq=False)
class Generation:
    """One request's result. It grows with each step, until `finish_reason` is set.

    Attributes:
        token_ids: The new tokens, the stop token included.
        text: Their text, without a stop token or string. Empty if there is no tokenizer.
        logprobs: One entry per token, if the request asked for them.
        error: The cause, if `finish_reason` is "error".
        index: Which of its prompt's `n` samples it is.
    """

    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    text: _JoinedText = _JoinedText()
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    stats: GenerationStats = field(default_factory=GenerationStats)
    index: int = 0

    def __post_init__(self) -> None:
        self.text_pieces: list[str]


class StreamUpdate(NamedTuple):
    """What is new since the last update, and the whole result so far."""

    text: str
    token_ids: list[int]
    generation: Generation
