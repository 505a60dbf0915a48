"""Replaying whole decode steps as graphs: one for each bucket of shapes."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import le
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.host.requests import RequestTable
from forerun.host.step import MAX_BACKLOG, Phase, StepShape, Work, WorkerOutput
from forerun.kernels import backend
from forerun.kernels.rounding import round_up
from forerun.kernels.upload import upload

Forward = Callable[[StepShape, Tensor], WorkerOutput]
"""A whole step: `lay_out_step` on these arguments, the target's pass, and the worker."""

Capture = Callable[[Callable[[], WorkerOutput]], tuple[WorkerOutput, Callable[[], None]]]
"""Records a call without running it. Returns its output, and a replay that fills that output."""

MIN_CONTEXT = 256
# A GPU's products take this many rows in the time of one, so fewer get no bucket of their own.
FREE_ROWS = 16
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
    and makes the worker's buffers; it is captured when it next comes up.

    Attributes:
        limits: If set, a step whose bucket is larger than each of these always runs eagerly.
    """

    def __init__(self, requests: RequestTable, forward: Forward, capture: Capture) -> None:
        self._requests, self._forward, self._capture = requests, forward, capture
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._hidden_states: Tensor | None = None
        self.limits: Sequence[StepShape] | None = None

    def __len__(self) -> int:
        return sum(graph is not None for graph in self._graphs.values())

    @staticmethod
    def can_run(shape: StepShape) -> bool:
        return all(work.phase == Phase.DECODE for work in shape.work)

    def is_captured(self, shape: StepShape) -> bool:
        """Whether `run` has nothing left to capture for this shape."""
        bucket = self.bucket(shape)
        return self._is_too_large(bucket) or self._graphs.get(self._key(bucket)) is not None

    def run(self, shape: StepShape, starts: Tensor | None = None) -> WorkerOutput:
        """Runs a step. The output has further rows for padding, and lasts until the next step.

        Only a capture makes the host wait for the device.

        Args:
            starts: [B], each request's real `Work.start`, if `shape` has only bounds on them.
        """
        bucket = self.bucket(shape)
        is_too_large = self._is_too_large(bucket)
        work = self.padded_work(shape, len(shape.work if is_too_large else bucket.work))
        if starts is not None:
            work[: len(starts), _START_COLUMN] = starts
        if is_too_large:
            return self._forward(shape, work)
        key = self._key(bucket)
        if key not in self._graphs:
            output = self._step(bucket, work)
            if len(self._graphs) == MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
            return output

        graph = self._graphs[key]
        if graph is None:
            # Later steps write to it, whichever mode they run in.
            with torch.inference_mode(False):
                static = work.clone()
            graph = _Graph(static, *self._capture(lambda: self._step(bucket, static)))
        # Dicts keep their order, so the least recently used graph is the first.
        del self._graphs[key]
        self._graphs[key] = graph
        graph.work.copy_(work)
        graph.replay()
        return graph.output

    def padded_work(self, shape: StepShape, batch: int) -> Tensor:
        """[batch, 5], a step's `Work` on the device, and then padding."""
        padding = Work(self._requests.padding_slot, Phase.PADDING, 0, 1)
        return upload(shape.work + (padding,) * (batch - len(shape.work)), self._requests.device)

    def _step(self, bucket: StepShape, work: Tensor) -> WorkerOutput:
        """A step with no large output of its own, which each graph would keep for good.

        The drafts' logits wait in the `RequestTable` anyway, and hidden states share one buffer.
        """
        output, requests = self._forward(bucket, work), self._requests
        if (hidden := output.hidden_states) is not None:
            if self._hidden_states is None:
                most_rows = round_up(requests.padding_slot) * (1 + requests.needs.max_drafts)
                with torch.inference_mode(False):
                    self._hidden_states = hidden.new_empty(most_rows, *hidden.shape[1:])
            hidden = self._hidden_states[: len(hidden)].copy_(hidden)
        drafts = replace(output.next_drafts, logits=None)
        return replace(output, next_drafts=drafts, hidden_states=hidden)

    def _is_too_large(self, bucket: StepShape) -> bool:
        def sizes(shape: StepShape) -> tuple[int, ...]:
            drafter_rows = 0 if shape.defers else 1 + shape.work[0].backlog
            return len(shape.work), shape.num_drafts, shape.draft_len, drafter_rows

        if self.limits is None:
            return False
        return not any(all(map(le, sizes(bucket), sizes(limit))) for limit in self.limits)

    def _key(self, bucket: StepShape) -> Hashable:
        """All that decides which operations a step runs."""
        requests, sampling = self._requests, self._requests.sampling
        key = bucket, sampling.signature, requests.counts is None, len(requests.buffers)
        if backend.uses_triton(requests.tokens):
            return key
        # The PyTorch kernels take shapes from these too.
        return key, sampling.max_top_k, sampling.has_top_p_alone, sampling.max_biased

    def bucket(self, shape: StepShape) -> StepShape:
        """The bounds that a decode step is padded to."""
        requests, work, needs = self._requests, shape.work, self._requests.needs
        batch, offered = round_up(len(work)), [item.num_drafts for item in work]
        # A budget that binds is kept exactly. The scheduler picks those that fill a bucket.
        num_drafts = shape.num_drafts
        if num_drafts == sum(offered):
            num_drafts = (
                max(round_up(batch + num_drafts), FREE_ROWS * bool(shape.draft_len)) - batch
            )
        drafts_each = needs.max_drafts if num_drafts else 0
        if not needs.branches:
            drafts_each = min(drafts_each, max(shape.draft_len, *offered))
        # Triton's kernels follow the live lengths, but PyTorch's pay for the bound.
        context = requests.max_seq_len
        if not backend.uses_triton(requests.tokens):
            context = max(MIN_CONTEXT, 1 << max(item.start for item in work).bit_length())
        bound = Work(
            slot=0,
            phase=Phase.DECODE,
            start=min(context, requests.max_seq_len - 2),
            num_rows=1 + drafts_each,
            backlog=MAX_BACKLOG if shape.defers or any(item.backlog for item in work) else 0,
        )
        return shape._replace(
            work=(bound,) * batch, num_drafts=min(num_drafts, batch * drafts_each), request_ids=()
        )
