"""Finding out, once, whether an engine's decode steps can be captured as graphs."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from forerun.engine.runner import Runner
from forerun.host.graphs import Capture, capture_on_cuda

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
    runner.graphs = None
    problem = f"decode steps can't be captured as CUDA graphs: {obstacle}"
    if wanted:
        raise ValueError(problem)
    warnings.warn(
        f"{problem}. They run eagerly; cuda_graphs=False hides this warning.", stacklevel=4
    )


@torch.no_grad()
def _try_graphs(runner: Runner, support: GraphSupport) -> str | None:
    """Turns graphs on, or says what is in the way."""
    if runner.target.ranks is not None:
        return "the check for waiting doesn't see the collectives of tensor_parallel"
    shapes = runner.dummy_shapes()
    # A first run may wait, to compile and to make buffers. If it fails, graphs aren't the cause.
    for shape in shapes:
        runner.execute(shape)
    try:
        # A failed capture can leave CUDA in a bad state, so the guard goes first.
        with support.no_waiting():
            for shape in shapes:
                runner.execute(shape)
        runner.use_graphs(support.capture)
        runner.warm_up(shapes[0])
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
