"""The cost of a step on this machine, measured once on made-up requests."""

import time
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial

import torch

from forerun.engine.runner import Runner
from forerun.host import Phase, SpecMetadata, Work, plan_step

CONTEXT = 192
REPEATS = 3
SAMPLE_BATCH = 16
# Once a pass takes this many times as long as one row, its time is taken to be linear in rows.
COMPUTE_BOUND = 4


class MeasuredStepCost:
    """A `StepCost` in seconds: the target's pass by its rows and requests, plus the worker's.

    It must be made before any request is admitted, as it uses their slots.
    """

    @torch.no_grad()
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        needs, slots = runner.table.needs, runner.table.padding_slot
        widest = needs.max_drafts + 1
        runner.table.draft_tokens.zero_()

        self._by_rows: dict[int, float] = {}
        rows = 1
        while True:
            batch, rows_each = -(-rows // widest), min(rows, widest)
            self._by_rows[rows] = self._target_time(batch, rows_each, rows - batch)
            if rows == slots * widest or self._by_rows[rows] > COMPUTE_BOUND * self._by_rows[1]:
                break
            rows = min(rows * 4, slots * widest)
        sample = min(slots, SAMPLE_BATCH)
        beyond_rows = self._target_time(sample, 1, 0) - _interpolate(self._by_rows, sample)
        self._per_request = max(beyond_rows, 0) / sample

        self._worker_times = {
            batch: {depth: self._worker_time(batch, depth) for depth in {0, 1, needs.max_depth}}
            for batch in {1, sample}
        }

    def __call__(self, batch: int, drafts: int, depth: int) -> float:
        worker = {size: _interpolate(times, depth) for size, times in self._worker_times.items()}
        target = _interpolate(self._by_rows, batch + drafts) + self._per_request * batch
        return target + _interpolate(worker, batch)

    def _step(self, batch: int, rows_each: int, budget: int, depth: int) -> SpecMetadata:
        table = self._runner.table
        start = max(0, min(CONTEXT, table.max_seq_len - 2 - rows_each))
        work = [Work(slot, Phase.DECODE, start, rows_each) for slot in range(batch)]
        return plan_step(table, work, draft_len=depth, draft_budget=budget, defer=True)

    def _target_time(self, batch: int, rows_each: int, budget: int) -> float:
        return self._time(
            partial(self._runner.target_pass, self._step(batch, rows_each, budget, 0))
        )

    def _worker_time(self, batch: int, depth: int) -> float:
        step = self._step(batch, depth + 1, batch * depth, depth)
        return self._time(partial(self._runner.worker, *self._runner.target_pass(step)))

    def _time(self, call: Callable[[], object]) -> float:
        times = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            call()
            if self._runner.table.device.type == "cuda":
                torch.cuda.synchronize(self._runner.table.device)
            times.append(time.perf_counter() - start)
        # The times decide what is measured next, which all ranks must do together.
        ranks = self._runner.table.ranks
        return ranks.share(min(times)) if ranks else min(times)


def _interpolate(points: Mapping[int, float], x: int) -> float:
    """Piecewise linear and never falling; past the last point, along the last segment."""
    xs = sorted(points)
    if len(xs) == 1:
        return points[xs[0]]
    right = min(max(bisect_left(xs, x), 1), len(xs) - 1)
    low = max(points[known] for known in xs[:right])
    slope = max(points[xs[right]] - low, 0) / (xs[right] - xs[right - 1])
    return low + slope * (x - xs[right - 1])
