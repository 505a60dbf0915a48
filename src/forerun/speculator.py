"""The one object through which a host drives speculation."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from forerun.config import DecodingConfig, SamplingParams
from forerun.host import (
    AttentionMetadata,
    DraftScheduler,
    Phase,
    Ranks,
    RequestTable,
    RequestUpdate,
    SpecMetadata,
    StepCost,
    StepShape,
    Work,
    WorkerOutput,
    lay_out_step,
    shape_step,
)
from forerun.host.updates import ReadBack, divide_output
from forerun.kernels.step import split_budget
from forerun.kernels.upload import upload
from forerun.workers import SpecWorkerBase, get_spec_worker

Scheduled = Mapping[Any, int | None] | Iterable[Any]
"""Request ids; or a map from each to the most rows that it may have, where None is no limit."""

Watcher = Callable[[RequestUpdate], object]


@dataclass
class RequestState:
    """How far a request has come, as of the last step that was recorded.

    Attributes:
        slot: Its row in the host's page table, and in the `RequestTable`.
        prefill_len: How many tokens it had when it was added.
        cached: How many of its tokens the target's cache holds.
        waiting_drafts: How many drafts its next step can verify.
        backlog: How many of its latest steps the drafter sat out.
    """

    slot: int
    prefill_len: int
    cached: int
    waiting_drafts: int = 0
    backlog: int = 0


class Speculator:
    """Tracks a host's requests, plans its steps, and runs the worker. It is for one thread.

    Args:
        config: How to speculate, or a worker. None decodes plainly.
        drafter: What the worker drafts with.
        ranks: Under tensor parallelism, the processes that make the same calls.

    Attributes:
        needs: What the host must set aside.
        requests: By the host's own ids.
    """

    def __init__(
        self,
        config: DecodingConfig | SpecWorkerBase | None,
        drafter: Any,
        max_batch_size: int,
        max_seq_len: int,
        vocab_size: int,
        device: torch.device | str,
        ranks: Ranks | None = None,
    ) -> None:
        if not isinstance(config, SpecWorkerBase):
            config = get_spec_worker(config and config.resolve_for(drafter))
        self.worker, self.drafter, self.needs = config, drafter, config.needs(drafter)
        self.table = RequestTable(
            self.needs, max_batch_size, max_seq_len, vocab_size, device, ranks
        )
        self.max_batch_size, self.device = max_batch_size, self.table.device
        self.requests: dict[Hashable, RequestState] = {}
        fixed = self.worker.config.model_copy(update={"adaptive_draft_len": False})
        self.draft_scheduler = DraftScheduler(fixed, self.needs)
        self._watchers: list[tuple[Watcher, bool]] = []

    @property
    def max_seq_len(self) -> int:
        return self.table.max_seq_len

    def shorten(self, max_seq_len: int) -> None:
        """Lowers the limit on a request's length, for a host whose cache turns out smaller."""
        self.table.max_seq_len = min(max_seq_len, self.max_seq_len)

    def adapt(self, measure: Callable[[], StepCost], for_graphs: bool = False) -> None:
        """Turns `adaptive_draft_len` on, if the config asks. Only then is `measure` called.

        Args:
            for_graphs: As in `DraftScheduler`.
        """
        config = self.worker.config
        if DraftScheduler.is_adaptive(config, self.needs):
            self.draft_scheduler = DraftScheduler(
                config, self.needs, measure(), self.table.ranks, for_graphs
            )

    def free_slot(self) -> int | None:
        """The slot that the next request gets, if there is room for one."""
        taken = {state.slot for state in self.requests.values()}
        return next((slot for slot in range(self.max_batch_size) if slot not in taken), None)

    def add(
        self,
        request_id: Hashable,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        eos_token_ids: Sequence[int] = (),
        output: Sequence[int] = (),
        cached: int = 0,
    ) -> int:
        """Takes a request on, and returns its slot. `RequestTable.admit` explains the keywords."""
        slot, length = self.free_slot(), len(prompt) + len(output)
        if request_id in self.requests:
            raise ValueError(f"request {request_id!r} has been added already")
        if slot is None:
            raise ValueError(f"max_batch_size={self.max_batch_size} requests are running already")
        if cached and (not 0 < cached < length or self.needs.prefix_lookahead is None):
            raise ValueError(f"{cached} of {length} tokens can't come from a prefix cache")
        self.table.admit(
            slot, prompt, params, eos_token_ids=eos_token_ids, output=output, cached=cached
        )
        self.requests[request_id] = RequestState(slot, length, cached)
        return slot

    def remove(self, request_id: Hashable) -> None:
        """Ends or preempts a request. A step that is still in flight will give it nothing."""
        self.table.release(self.requests[request_id].slot)
        del self.requests[request_id]

    def clear(self) -> None:
        """Removes every request, even one that an interrupt left half added."""
        self.requests = {}
        for slot in range(self.max_batch_size):
            self.table.release(slot)

    def next_work(
        self, request_id: Hashable, max_rows: int | None = None, after: StepShape | None = None
    ) -> Work:
        """The most that a request's next step will run, which tells a host what to reserve.

        Args:
            after: A decode step of this request that is in flight, and may accept all its drafts.
        """
        state = self.requests[request_id]
        if state.cached < state.prefill_len:
            remaining = state.prefill_len - state.cached
            rows = remaining if max_rows is None else min(remaining, max_rows)
            phase = Phase.LAST_CHUNK if rows == remaining else Phase.CHUNK
            return Work(state.slot, phase, state.cached, rows)
        start, drafts, backlog = state.cached, state.waiting_drafts, state.backlog
        if after is not None:
            work = after.work[after.request_ids.index(request_id)]
            start += 1 + min(work.num_drafts, self.needs.max_depth)
            most = self.needs.max_drafts if self.needs.branches else after.draft_len
            drafts, backlog = most if after.draft_len else 0, (backlog + 1) * after.defers
        rows = 1 + drafts if max_rows is None else min(1 + drafts, max_rows)
        return Work(state.slot, Phase.DECODE, start, rows, backlog)

    def prepare(self, scheduled: Scheduled) -> SpecMetadata:
        """Lays out a step over these requests, in this order. It changes none of them."""
        shape = self.plan(scheduled)
        return self.lay_out(shape, upload(shape.work, self.device))

    def plan(
        self, scheduled: Scheduled, after: StepShape | None = None, sort: bool = False
    ) -> StepShape:
        """The first half of `prepare`, which a graph can't hold. `after` is `next_work`'s.

        Args:
            sort: Put like requests side by side, for attention that pads neighbours to one shape.
        """
        limits = scheduled if isinstance(scheduled, Mapping) else dict.fromkeys(scheduled)
        ids = list(limits)
        work = [self.next_work(request_id, limits[request_id], after) for request_id in ids]
        draft_len, budget = self.draft_scheduler.plan(len(work))
        can_read = self.device.type == "cpu" and after is None
        if budget and len(work) > 1 and can_read:
            work = self._with_exact_rows(work, budget)
        prices = self.draft_scheduler.prices(len(work)) if draft_len and can_read else None
        if prices is not None:
            draft_len = self.needs.max_depth
        if sort:
            order = sorted(range(len(ids)), key=lambda index: like_with_like(work[index]))
            ids, work = [ids[index] for index in order], [work[index] for index in order]
        return self.shape(work, draft_len, budget)._replace(request_ids=tuple(ids), prices=prices)

    def shape(self, work: Sequence[Work], draft_len: int, budget: int | None = None) -> StepShape:
        """A step of no request's, for a dummy run. It uses the slots that `work` names."""
        defer = self.needs.max_depth > 0
        return shape_step(self.table, work, draft_len=draft_len, draft_budget=budget, defer=defer)

    def lay_out(self, shape: StepShape, work: Tensor) -> SpecMetadata:
        """The second half of `prepare`, given `shape.work` on the device. A graph can hold it."""
        return lay_out_step(self.table, shape, work)

    def starts_after(self, shape: StepShape, after: StepShape, output: WorkerOutput) -> Tensor:
        """[B], where the requests of `shape` really start once `after` has given `output`."""
        rows = [after.request_ids.index(request_id) for request_id in shape.request_ids]
        cached = [self.requests[request_id].cached for request_id in shape.request_ids]
        indices, starts = upload([rows, cached], self.device)
        return starts + output.new_tokens_lens[indices]

    def run(
        self,
        step: SpecMetadata,
        hidden_states: Tensor,
        logits: Tensor | None,
        attn_metadata: AttentionMetadata,
        *,
        accepted: tuple[Tensor, Tensor] | None = None,
    ) -> WorkerOutput:
        """Verifies and drafts, after the target's pass. If it raises, repeat from that pass.

        Args:
            hidden_states: [T, features], the target's states that `needs` names.
            logits: [R, V], the target's, at `step.logit_rows`.
            accepted: From a host that keeps its own sampler, as `SpecMetadata.verdict`.
        """
        if accepted is not None:
            step = replace(step, verdict=accepted)
        elif logits is None:
            raise ValueError("a step needs the target's logits, or what the host accepted")
        inputs = step.input_ids, step.position_ids, hidden_states, logits
        output = self.worker(*inputs, attn_metadata, step, self.drafter)
        return replace(output, hidden_states=hidden_states)

    def read_back(self, output: WorkerOutput) -> ReadBack:
        """Starts copying an output for `record`, before another replay overwrites it."""
        return ReadBack(output, self._watches_hidden_states)

    def record(
        self, step: SpecMetadata | StepShape, output: WorkerOutput | ReadBack
    ) -> list[RequestUpdate]:
        """Waits for a step, moves its requests on, and returns what it gave each of them."""
        if isinstance(output, WorkerOutput) and self.device.type != "cpu":
            output = self.read_back(output)
        output = output.wait() if isinstance(output, ReadBack) else output
        divided, updates = divide_output(step, output, self._watches_hidden_states), []
        for update, work in zip(divided, step.work, strict=True):
            if (state := self.requests.get(update.request_id)) is not None:
                updates.append(update._replace(start=state.cached))
                decodes = work.phase == Phase.DECODE
                state.cached += len(update.new_tokens) if decodes else work.num_rows
                state.waiting_drafts = len(update.next_drafts)
                state.backlog = work.backlog + 1 if step.defers else 0
        # The step has taken effect, so it must not be repeated for the sake of statistics.
        with suppress(torch.OutOfMemoryError):
            self.draft_scheduler.observe(step, output)
        for watcher, _ in self._watchers:
            for update in updates:
                watcher(update)
        return updates

    @contextmanager
    def watch(self, watcher: Watcher, hidden_states: bool = False) -> Iterator[None]:
        """Within the block, `record` hands each update to `watcher`. This works under graphs."""
        entry = watcher, hidden_states
        self._watchers = [*self._watchers, entry]
        try:
            yield
        finally:
            self._watchers = [other for other in self._watchers if other is not entry]

    @property
    def _watches_hidden_states(self) -> bool:
        return any(wants for _, wants in self._watchers)

    def _with_exact_rows(self, work: list[Work], budget: int) -> list[Work]:
        """A CPU's attention pays for a request's bound on rows, and reading the split is free."""
        if budget >= sum(item.num_drafts for item in work):
            return work
        fitted, survival = shape_step(self.table, work).work, self.table.draft_survival
        counts = split_budget(torch.tensor(fitted), survival, survival.shape[1], budget).tolist()
        return [
            item._replace(num_rows=item.num_rows - item.num_drafts + count)
            for item, count in zip(work, counts, strict=True)
        ]


def like_with_like(work: Work) -> tuple[int, int]:
    return work.num_rows, work.start
