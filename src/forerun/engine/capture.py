"""Finding out which of an engine's decode steps can be graphs, and capturing the usual ones."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product, takewhile
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.engine.runner import Runner
from forerun.host import Phase, StepShape, Work
from forerun.host.graphs import Capture, capture_on_cuda
from forerun.host.step import MAX_BACKLOG
from forerun.kernels.rounding import round_sizes

# After this, start-up captures only a batch of one. The rest is captured when it comes up.
CAPTURE_SECONDS = 5.0

# Frames that only report a wait, and so don't say whose code waited.
_REPORTERS = (Path(torch.__file__).parent, Path(__file__).parents[1] / "testing")


class GraphSupport(NamedTuple):
    """How a device captures a step, and a guard that fails on whatever makes the host wait."""

    capture: Capture
    no_waiting: Callable[[], AbstractContextManager[None]]


def graph_support(device: torch.device) -> GraphSupport | None:
    is_cuda = device.type == "cuda"
    return GraphSupport(capture_on_cuda(device), _no_synchronisation) if is_cuda else None


def set_up_graphs(runner: Runner, wanted: bool | None) -> None:
    """Settles `LLM`'s `cuda_graphs`. No request may have been admitted yet."""
    device = runner.target.device
    support = None if wanted is False else graph_support(device)
    if support is None:
        if wanted:
            raise ValueError(f"cuda_graphs needs a CUDA device, not {device}")
        return
    if (obstacle := _try_graphs(runner, support)) is None:
        return
    steps = "decode steps" if runner.graphs is None else "the larger decode steps"
    problem = f"{steps} can't be captured as CUDA graphs: {obstacle}"
    if wanted:
        raise ValueError(problem)
    advice = "; cuda_graphs=False hides this warning" if runner.graphs is None else ""
    warnings.warn(f"{problem}. They run eagerly{advice}.", stacklevel=4)


@torch.no_grad()
def _try_graphs(runner: Runner, support: GraphSupport) -> str | None:
    """Turns graphs on for the steps that can have them, and says what keeps the others from it."""
    if runner.target.ranks is not None:
        return "the check for waiting doesn't see the collectives of tensor_parallel"
    runner.use_graphs(support.capture)
    graphs, speculator = runner.graphs, runner.speculator
    assert graphs is not None
    slots, depth = speculator.max_batch_size, speculator.needs.max_depth

    def obstacle_to(shape: StepShape) -> str | None:
        # A failed capture can leave CUDA in a bad state, so an eager run under a guard decides.
        bucket = graphs.bucket(shape)
        work = graphs.padded_work(shape, len(bucket.work))
        # A first run may wait, to compile and to make buffers. Its failure isn't the graphs'.
        runner.forward(bucket, work)
        return _obstacle_in(lambda: runner.forward(bucket, work), support.no_waiting())

    # A model may choose its kernels by the number of rows, so small steps are tried too.
    smallest = [_dummy(runner, 1, 0, 0), _dummy(runner, 1, depth, 1)]
    obstacle = next(filter(None, map(obstacle_to, smallest)), None)
    if obstacle is None:
        partial = obstacle_to(_dummy(runner, slots, depth, None, MAX_BACKLOG))
        if partial is not None:
            graphs.limits = [
                graphs.bucket(shape)
                for ladder in _ladders(runner)
                for shape in takewhile(lambda shape: obstacle_to(shape) is None, ladder)
            ]
        obstacle = _obstacle_in(lambda: _capture_usual(runner), nullcontext())
        if obstacle is None:
            return partial
    runner.graphs = None
    return obstacle


def _dummy(
    runner: Runner, batch: int, depth: int, budget: int | None, backlog: int = 0
) -> StepShape:
    """A decode step whose requests offer all the drafts that this depth gives."""
    speculator, needs = runner.speculator, runner.speculator.needs
    rows = 1 + (needs.max_drafts if needs.branches and depth else depth)
    slots = range(min(batch, speculator.max_batch_size))
    return speculator.shape(
        [Work(slot, Phase.DECODE, 0, rows, backlog) for slot in slots], depth, budget
    )


def _ladders(runner: Runner) -> Iterator[list[StepShape]]:
    """Runs of ever larger steps. Once a step waits, those after it in its run are taken to."""
    needs, batches = runner.speculator.needs, round_sizes(runner.speculator.max_batch_size)
    yield [_dummy(runner, batch, 0, 0) for batch in batches]
    for batch, backlog in product(batches, (0, MAX_BACKLOG)) if needs.max_depth else ():
        budgets = [
            rows - batch for rows in round_sizes(batch * (1 + needs.max_drafts)) if rows > batch
        ]
        yield [_dummy(runner, batch, needs.max_depth, budget, backlog) for budget in budgets]


def _capture_usual(runner: Runner) -> None:
    """Each batch size at its configured depth, with each usual kind of sampling.

    The largest go first, so that the others fit in the memory that those leave in the pool.
    """
    speculator, deadline = runner.speculator, time.monotonic() + CAPTURE_SECONDS
    for batch in reversed(round_sizes(speculator.max_batch_size)):
        if batch > 1 and time.monotonic() > deadline:
            continue
        plan = speculator.draft_scheduler.plan(min(batch, speculator.max_batch_size))
        for _ in speculator.table.sampling.usual_signatures():
            runner.warm_up(_dummy(runner, batch, *plan))


def _obstacle_in(call: Callable[[], object], guard: AbstractContextManager[None]) -> str | None:
    try:
        with guard:
            call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        return _describe(error)
    return None


def _describe(error: Exception) -> str:
    frame = next(
        frame
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _REPORTERS)
    )
    return f'"{error}" in {frame.name} ({frame.filename}:{frame.lineno})'


@contextmanager
def _no_synchronisation() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
