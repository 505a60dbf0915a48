"""The cost of a step on this machine, measured once on dummy requests."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from typing import NamedTuple, Protocol

import torch

from forerun.host import Phase, StepShape, Work
from forerun.host.step import MAX_BACKLOG
from forerun.speculator import Speculator, like_with_like

CONTEXTS = (160, 96, 224, 128, 192)
# How a budget of one draft for each request tends to be split, when it has a choice.
RAGGED_DRAFTS = (0, 1, 1, 2)
# Slow steps are timed fewer times: they vary less, and start-up shouldn't wait for them.
MAX_ROUNDS, ENOUGH_SECONDS = 5, 2.0
# Once a step takes this many times as long as the smallest, its time is taken to be linear.
COMPUTE_BOUND = 3
CATCH_UP_BATCH = 4


class DummyRunner(Protocol):
    """A host that can run a step of no request's."""

    speculator: Speculator

    def execute(self, shape: StepShape) -> object:
        """Runs all from `Speculator.lay_out` to `Speculator.run`, as for a real step."""

    def warm_up(self, shape: StepShape) -> object:
        """Runs it until `execute` has nothing left to compile or capture."""


class _Point(NamedTuple):
    """A step whose requests have that many drafts on average, and each that backlog."""

    batch: int
    drafts_each: int = 0
    depth: int = 0
    backlog: int = 0
    is_ragged: bool = False


class MeasuredStepCost:
    """A `StepCost` in seconds. It interpolates between whole steps, run as real ones are.

    It must be made before any request is admitted, as it uses their slots.
    """

    @torch.no_grad()
    def __init__(self, runner: DummyRunner) -> None:
        self._runner, self._speculator = runner, runner.speculator
        needs, slots = self._speculator.needs, self._speculator.max_batch_size
        times: dict[_Point, float] = {}
        for batch in _sizes(slots):
            points = {_Point(batch, 0, depth) for depth in (0, 1, needs.max_depth)}
            if batch >= len(RAGGED_DRAFTS) and needs.max_drafts > 1:
                points.add(_Point(batch, 1, 1, is_ragged=True))
            times |= {point: self._first_time(point) for point in sorted(points)}
            for drafts in _sizes(needs.max_drafts):
                point = _Point(batch, drafts, 1)
                times[point] = self._first_time(point)
                if times[point] - times[_Point(batch, 0, 1)] > times[_Point(1)]:
                    break  # far enough into the linear part to know its slope
            if times[_Point(batch)] > COMPUTE_BOUND * times[_Point(1)]:
                break
        batches = sorted({point.batch for point in times})
        catch_up = _Point(max(b for b in batches if b <= CATCH_UP_BATCH), backlog=MAX_BACKLOG)
        times[catch_up] = self._first_time(catch_up)
        # In rounds, so that a busy moment spoils one sample of several points, not all of one.
        for _ in range(min(round(ENOUGH_SECONDS / sum(times.values())), MAX_ROUNDS - 1)):
            times = {point: min(best, self._time(point)) for point, best in times.items()}

        # A drafter that sits out steps makes up for them later.
        extra = max(times.pop(catch_up) - times[_Point(catch_up.batch)], 0)
        self._idling = extra / catch_up.batch / (MAX_BACKLOG + 1)
        self._by_depth: dict[int, dict[int, float]] = {batch: {} for batch in batches}
        self._by_drafts: dict[int, dict[int, float]] = {batch: {} for batch in batches}
        self._raggedness = dict.fromkeys(batches, 0.0)
        for (batch, drafts, depth, _, is_ragged), seconds in times.items():
            if is_ragged:
                self._raggedness[batch] = max(seconds - times[_Point(batch, 1, 1)], 0)
                continue
            if not drafts:
                self._by_depth[batch][depth] = seconds
            if depth == 1:
                self._by_drafts[batch][drafts] = seconds
        self._known: dict[tuple[int, int, int], float] = {}

    def __call__(self, batch: int, drafts: int, depth: int) -> float:
        if (batch, drafts, depth) not in self._known:
            self._known[batch, drafts, depth] = self._estimate(batch, drafts, depth)
        return self._known[batch, drafts, depth]

    def _estimate(self, batch: int, drafts: int, depth: int) -> float:
        needs, each = self._speculator.needs, drafts / batch
        # The split is even if hardly any draft is verified, or all of a chain.
        unevenness = min(2 * each, 1 if needs.branches else max(depth - each, 0), 1)
        times = {}
        for size, by_drafts in self._by_drafts.items():
            verifying = _interpolate(by_drafts, each) - by_drafts[0]
            uneven = unevenness * self._raggedness[size]
            times[size] = _interpolate(self._by_depth[size], depth) + verifying + uneven
        return _interpolate(times, batch) + (0 if depth else self._idling * batch)

    def _shape(self, point: _Point) -> StepShape:
        counts = [
            *islice(cycle(RAGGED_DRAFTS if point.is_ragged else [point.drafts_each]), point.batch)
        ]
        room = max(self._speculator.max_seq_len - 3 - max(counts), 0)
        work = [
            Work(slot, Phase.DECODE, min(start, room), 1 + count, point.backlog)
            for slot, (start, count) in enumerate(zip(cycle(CONTEXTS), counts))
        ]
        return self._speculator.shape(sorted(work, key=like_with_like), point.depth)

    def _first_time(self, point: _Point) -> float:
        # A GPU compiles and captures each new shape. A CPU is slow only on its very first step.
        if point == _Point(1) or self._speculator.device.type != "cpu":
            self._runner.warm_up(self._shape(point))
        return self._time(point)

    def _time(self, point: _Point) -> float:
        ranks, shape = self._speculator.table.ranks, self._shape(point)
        self._wait()
        start = time.perf_counter()
        self._runner.execute(shape)
        self._wait()
        seconds = time.perf_counter() - start
        # The times decide what is measured next, which all ranks must do together.
        return ranks.broadcast(seconds) if ranks else seconds

    def _wait(self) -> None:
        if self._speculator.device.type == "cuda":
            torch.cuda.synchronize(self._speculator.device)


def _sizes(most: int) -> Iterator[int]:
    """1, 4, 16, ... and then `most`."""
    size = 1
    while size < most:
        yield size
        size *= 4
    yield most


def _interpolate(points: Mapping[int, float], x: float) -> float:
    """Piecewise linear and never falling; past the last point, along the last segment."""
    xs = sorted(points)
    if len(xs) == 1:
        return points[xs[0]]
    right = min(max(bisect_left(xs, x), 1), len(xs) - 1)
    low = max(points[known] for known in xs[:right])
    slope = max(points[xs[right]] - low, 0) / (xs[right] - xs[right - 1])
    return low + slope * (x - xs[right - 1])
