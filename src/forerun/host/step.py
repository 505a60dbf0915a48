"""One step: what the host schedules, what the worker is given, and what it returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from forerun.host.drafts import Drafts
from forerun.host.requests import RequestTable
from forerun.kernels.layout import RowLayout
from forerun.kernels.step import Phase as Phase

MAX_BACKLOG = 32


class Work(NamedTuple):
    """One request's share of a step.

    Attributes:
        start: The position of its first row, which is how many tokens the target has cached.
        num_rows: The chunk's length. In decoding, one more than the most drafts to verify.
        backlog: How many of its steps in a row, just before this one, were planned with `defer`.
    """

    slot: int
    phase: Phase
    start: int
    num_rows: int
    backlog: int = 0

    @property
    def num_drafts(self) -> int:
        return self.num_rows - 1 if self.phase == Phase.DECODE else 0


class Prices(NamedTuple):
    """What drafting costs, as the tokens that the batch would emit in that time.

    A step has prices only where reading its tensors is free: on a CPU, and outside graphs.

    Attributes:
        level: Of drafting one level deeper.
        draft: Of verifying one more draft.
    """

    level: float
    draft: float


class StepShape(NamedTuple):
    """All that the host knows of a step, and all that its shapes and launches depend on.

    Attributes:
        work: A larger `start`, `num_rows` or `backlog` than a request really has only pads.
        num_drafts: The most drafts that are verified in all.
        draft_len: How deep to draft for the next step. At 0, a worker only keeps its state valid.
        defers: Whether a worker may put off even that, until a step that doesn't defer.
        request_ids: Whose `work` it is, if a `Speculator` planned the step.
        prices: For a worker that `takes_prices`. It may then read the step's tensors.
    """

    work: tuple[Work, ...]
    num_drafts: int
    draft_len: int
    defers: bool
    request_ids: tuple[Hashable, ...] = ()
    prices: Prices | None = None


@dataclass(frozen=True, eq=False)
class SpecMetadata:
    """A planned step over B requests, T rows and R rows of logits. `plan_step` makes it.

    Attributes:
        work, draft_len, defers, request_ids, prices: As in `StepShape`.
        layout: The rows of the target's pass.
        phases: [B], each request's `Phase`.
        backlogs: [B], each request's `Work.backlog`.
        first_positions: [B], of the first token that each request can emit.
        input_ids, position_ids: [T], the target's inputs.
        logit_rows: [R], the rows that need logits: a chunk's last, and all that decode.
        logit_offsets: [B + 1], how those divide among the requests.
        drafts: The drafts under verification.
        bitmask: [R, ceil(V / 32)] int32, the tokens that each row may emit, in xgrammar's layout.
        forced_acceptance: For benchmarks only: accept this many drafts, whatever they are.
        verdict: From a host that keeps its own sampler: the tokens [B, any] that each request
            emits, which are its accepted drafts and one more, and how many those are [B].
    """

    requests: RequestTable
    work: tuple[Work, ...]
    layout: RowLayout
    phases: Tensor
    backlogs: Tensor
    first_positions: Tensor
    input_ids: Tensor
    position_ids: Tensor
    logit_rows: Tensor
    logit_offsets: Tensor
    drafts: Drafts
    draft_len: int
    defers: bool
    bitmask: Tensor | None = None
    forced_acceptance: float | None = None
    verdict: tuple[Tensor, Tensor] | None = None
    request_ids: tuple[Hashable, ...] = ()
    prices: Prices | None = None

    @property
    def slots(self) -> Tensor:
        """[B]"""
        return self.layout.slots

    @property
    def history(self) -> Tensor:
        """[slots, L], the columns of the token table that this step can reach."""
        reach = max(work.start + work.num_rows for work in self.work) + 1
        return self.requests.tokens[:, :reach]


@dataclass(frozen=True, eq=False)
class WorkerOutput:
    """What a step gave. The tensors are the caller's to keep: no later eager step writes to them.

    Attributes:
        new_tokens: [B, N + 1], the emitted tokens, padded with -1.
        new_tokens_lens: [B], how many; 0 for padding and for an unfinished prompt.
        path: [B, N + 1], the logits row within its request that emitted each token.
        error: [B] bool, set where the target's logits were unusable. End such a request.
        verified_drafts: The drafts that this step judged.
        next_drafts: The drafts for the next step. They also wait in the `RequestTable`.
        next_new_tokens: [B, 1 + drafts], the newest token and then those drafts.
        logprobs: [B, N + 1], or None if no request wants them.
        top_tokens, top_logprobs: [B, N + 1, n], likewise.
        hidden_states: [T, features], the target's. A `Speculator` adds them, for its watchers.
    """

    new_tokens: Tensor
    new_tokens_lens: Tensor
    path: Tensor
    error: Tensor
    verified_drafts: Drafts
    next_drafts: Drafts
    next_new_tokens: Tensor
    logprobs: Tensor | None = None
    top_tokens: Tensor | None = None
    top_logprobs: Tensor | None = None
    hidden_states: Tensor | None = None

    @property
    def next_draft_tokens(self) -> Tensor:
        """[B, drafts], padded with -1."""
        return self.next_drafts.tokens
