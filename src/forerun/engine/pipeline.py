"""The order of launching and recording: the CPU prepares a step while the last one runs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from forerun.engine.masks import StepMasks
from forerun.engine.request import Request
from forerun.engine.results import TokenLogprobs
from forerun.engine.runner import Runner
from forerun.engine.scheduler import Scheduler
from forerun.host import Phase, RequestUpdate, StepShape, WorkerOutput
from forerun.host.updates import ReadBack


@dataclass
class _Launched:
    """A step between its launch and its record. Its requests may have ended meanwhile.

    Attributes:
        errors: What went wrong in the requests' token masks.
        copy: Of a graph's output, which lasts only until the next launch.
    """

    requests: list[Request]
    shape: StepShape
    output: WorkerOutput
    errors: Mapping[Request, str]
    is_graphed: bool
    copy: ReadBack | None = None

    @property
    def unfinished(self) -> list[Request]:
        return [request for request in self.requests if request.result.finish_reason is None]


class Pipeline:
    """Keeps at most one step in flight between calls.

    While one is, no request is admitted or preempted, so its slots and pages go to nobody else.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner, self._speculator = scheduler, runner, runner.speculator
        self._in_flight: _Launched | None = None

    @torch.no_grad()
    def advance(self) -> None:
        """Records one step, if there is work. If memory runs out, call it again."""
        if self._in_flight is None or not self._in_flight.unfinished:
            self._in_flight = None
            if not (batch := self._scheduler.schedule()):
                return
            self._in_flight = self._launch(batch)
        step = self._in_flight
        if step.is_graphed and step.copy is None:
            step.copy = self._speculator.read_back(step.output)
        following = self._launch_after(step) if step.is_graphed else None
        try:
            updates = self._speculator.record(step.shape, step.copy or step.output)
        except torch.OutOfMemoryError:
            self.restart()
            raise
        self._in_flight = following
        requests: dict[Any, Request] = {request.result: request for request in step.unfinished}
        for update in updates:
            if (request := requests.get(update.request_id)) is None:
                continue
            if request in step.errors:
                request.finish("error", step.errors[request])
            else:
                _apply(update, request)

    def restart(self) -> None:
        """Drops the step in flight, and has every request prefill its tokens again."""
        self._in_flight = None
        self._scheduler.restart()

    def _launch(
        self, batch: Mapping[Request, int | None], after: _Launched | None = None
    ) -> _Launched:
        """Hands a step to the device. If it runs out of memory, nothing has changed."""
        speculator = self._speculator
        by_id: dict[Any, Request] = {request.result: request for request in batch}
        scheduled = {request.result: rows for request, rows in batch.items()}
        shape = speculator.plan(scheduled, after.shape if after else None, sort=True)
        requests = [by_id[request_id] for request_id in shape.request_ids]
        if any(request.token_mask for request in requests):
            masks = StepMasks(requests)
            output = self._runner.execute(shape, masks=masks)
            return _Launched(requests, shape, output, masks.errors, is_graphed=False)
        starts = speculator.starts_after(shape, after.shape, after.output) if after else None
        output = self._runner.execute(shape, starts)
        return _Launched(requests, shape, output, {}, self._runner.graphs_for(shape) is not None)

    def _launch_after(self, step: _Launched) -> _Launched | None:
        # The next call launches it in the usual way, and raises if memory is still short.
        with suppress(torch.OutOfMemoryError):
            if self._scheduler.reserve_ahead(step.unfinished, step.shape):
                return self._launch(dict.fromkeys(step.unfinished), after=step)
        return None


def _apply(update: RequestUpdate, request: Request) -> None:
    logprobs = []
    if (top := request.params.logprobs) is not None and update.logprobs:
        logprobs = [
            TokenLogprobs(own, dict(islice(best.items(), top))) for own, best in update.logprobs
        ]
    kept = request.extend(update.new_tokens, logprobs)
    if update.error and not request.result.finish_reason:
        request.finish("error", "the model's logits had a NaN, or allowed no token")
    if update.phase == Phase.DECODE:
        accepted = len(update.new_tokens) + update.error - 1
        request.result.stats.record(len(update.drafts), min(kept, accepted), kept)
