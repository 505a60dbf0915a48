"""Replaying whole decode steps as graphs: one for each bucket of shapes."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.host.requests import RequestTable
from forerun.host.step import MAX_BACKLOG, Phase, StepShape, Work, WorkerOutput
from forerun.kernels import backend
from forerun.kernels.upload import upload

Forward = Callable[[StepShape, Tensor], WorkerOutput]
"""A whole step: `lay_out_step` on these arguments, the target's pass, and the worker."""

Capture = Callable[[Callable[[], WorkerOutput]], tuple[WorkerOutput, Callable[[], None]]]
"""Records a call without running it. Returns its output, and a replay that fills that output."""

MIN_CONTEXT = 256
MAX_GRAPHS = 256
_START_COLUMN = Work._fields.index("start")


def capture_on_cuda(device: torch.device | None = None) -> Capture:
    """A `Capture` whose graphs share one memory pool, so only the last replay's output is valid."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
    # A pool can't be used again once its last graph has gone.
    latest: list[torch.cuda.CUDAGraph] = []

    def capture(call: Callable[[], WorkerOutput]) -> tuple[WorkerOutput, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with (
            _no_garbage_collection(),
            # This selects the device, and restores the caller's stream even if the capture fails.
            torch.cuda.stream(stream),
            # The caller's other threads may go on using the GPU.
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            output = call()
        latest[:] = [graph]
        return output, graph.replay

    return capture


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting another engine's graphs would make CUDA calls that a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Graph(NamedTuple):
    work: Tensor
    output: WorkerOutput
    replay: Callable[[], None]


class StepGraphs:
    """Pads each decode step to a bucket. A bucket runs eagerly once, which compiles its kernels
    and makes the worker's buffers; it is captured when it next comes up."""

    def __init__(self, requests: RequestTable, forward: Forward, capture: Capture) -> None:
        self._requests, self._forward, self._capture = requests, forward, capture
        self._graphs: dict[Hashable, _Graph | None] = {}

    def __len__(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    @staticmethod
    def can_run(shape: StepShape) -> bool:
        return all(work.phase == Phase.DECODE for work in shape.work)

    def is_captured(self, shape: StepShape) -> bool:
        return self._graphs.get(self._key(self._bucket(shape))) is not None

    def run(self, shape: StepShape, starts: Tensor | None = None) -> WorkerOutput:
        """Runs a step. The output has further rows for padding, and lasts until the next step.

        Only a capture makes the host wait for the device.

        Args:
            starts: [B], each request's real `Work.start`, if `shape` has only bounds on them.
        """
        requests, bucket = self._requests, self._bucket(shape)
        padding = Work(requests.padding_slot, Phase.PADDING, 0, 1)
        padded = shape.work + (padding,) * (len(bucket.work) - len(shape.work))
        work = upload(padded, requests.device)
        if starts is not None:
            work[: len(starts), _START_COLUMN] = starts
        key = self._key(bucket)
        if key not in self._graphs:
            output = self._forward(bucket, work)
            if len(self._graphs) == MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
            return output

        graph = self._graphs[key]
        if graph is None:
            # Later steps write to it, whichever mode they run in.
            with torch.inference_mode(False):
                static = work.clone()
            graph = _Graph(static, *self._capture(lambda: self._forward(bucket, static)))
        # Dicts keep their order, so the least recently used graph is the first.
        del self._graphs[key]
        self._graphs[key] = graph
        graph.work.copy_(work)
        graph.replay()
        return graph.output

    def _key(self, bucket: StepShape) -> Hashable:
        """All that decides which operations a step runs."""
        requests, sampling = self._requests, self._requests.sampling
        key = bucket, sampling.signature, requests.counts is None, len(requests.buffers)
        if backend.uses_triton(requests.tokens):
            return key
        # The PyTorch kernels take shapes from these too.
        return key, sampling.max_top_k, sampling.has_top_p_alone, sampling.max_biased

    def _bucket(self, shape: StepShape) -> StepShape:
        requests, work = self._requests, shape.work
        batch = round_up(len(work))
        drafts_each = min(
            round_up(max(item.num_drafts for item in work)), requests.needs.max_drafts
        )
        context = max(MIN_CONTEXT, 1 << max(item.start for item in work).bit_length())
        bound = Work(
            slot=0,
            phase=Phase.DECODE,
            start=min(context, requests.max_seq_len - 2),
            num_rows=1 + drafts_each,
            backlog=MAX_BACKLOG if any(item.backlog for item in work) else 0,
        )
        # A budget that binds is kept exactly. The scheduler picks those from a few round sizes.
        is_budgeted = shape.num_drafts < sum(item.num_drafts for item in work)
        num_drafts = shape.num_drafts if is_budgeted else round_up(shape.num_drafts)
        return shape._replace(
            work=(bound,) * batch, num_drafts=min(num_drafts, batch * drafts_each), request_ids=()
        )


def round_up(count: int, bits: int = 2) -> int:
    """Up to that many significant bits. Two give 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max(count.bit_length() - bits, 0)
    return -(-count // step) * step
