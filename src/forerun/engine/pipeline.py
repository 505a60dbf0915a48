"""The order of launching and recording: the host prepares a step while the last one runs."""

from contextlib import suppress

import torch

from forerun.engine.launched import LaunchedStep
from forerun.engine.runner import Runner
from forerun.engine.scheduler import Scheduler
from forerun.host import DraftScheduler


class Pipeline:
    """Keeps at most one step in flight between calls.

    While one is, no request is admitted or preempted, so its slots and pages go to nobody else.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._in_flight: LaunchedStep | None = None

    @torch.no_grad()
    def advance(self, drafting: DraftScheduler) -> None:
        """Records one step, if there is work. If memory runs out, call it again."""
        if self._in_flight is None or not self._in_flight.is_wanted:
            self._in_flight = None
            if not (batch := self._scheduler.schedule()):
                return
            self._in_flight = self._runner.launch(batch, drafting)
        step = self._in_flight
        step.read_back()
        self._in_flight = self._launch_after(step, drafting)
        step.record(drafting)

    def restart(self) -> None:
        """Drops the step in flight, and has every request prefill its tokens again."""
        self._in_flight = None
        self._scheduler.restart()

    def _launch_after(self, step: LaunchedStep, drafting: DraftScheduler) -> LaunchedStep | None:
        if step.is_graphed:
            bounds = step.next_bounds(self._runner.table.needs.max_depth)
            # The next call launches it in the usual way, and raises if memory is still short.
            with suppress(torch.OutOfMemoryError):
                if self._scheduler.reserve_ahead(bounds):
                    return self._runner.launch(bounds, drafting, after=step)
        return None
