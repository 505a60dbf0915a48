"""A step between its launch and its record: the device may still be running it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from forerun.engine.request import Request
from forerun.engine.results import TokenLogprobs
from forerun.host import Drafts, DraftScheduler, Phase, StepShape, Work, WorkerOutput
from forerun.kernels.upload import upload


@dataclass(eq=False)
class LaunchedStep:
    """Until `record`, its requests' fields are those from before it.

    Attributes:
        requests: In the order of `shape.work`. Any of them may have ended since the launch.
        output: On the device. A graph's lasts only until the next launch.
        errors: What went wrong in the requests' token masks.
        is_graphed: Whether it is a step of the kind that graphs run.
    """

    requests: Sequence[Request]
    shape: StepShape
    output: WorkerOutput
    errors: Mapping[Request, str]
    is_graphed: bool
    _read_back: "ReadBack | None" = field(default=None, init=False)

    @property
    def is_wanted(self) -> bool:
        return any(request.result.finish_reason is None for request in self.requests)

    def read_back(self) -> "ReadBack":
        """Starts copying the output to the host, once. It must precede the next launch."""
        if self._read_back is None:
            self._read_back = ReadBack(self.output, is_overwritten=self.is_graphed)
        return self._read_back

    def next_bounds(self, max_depth: int) -> list[tuple[Request, Work]]:
        """For a decode step, the most that each unfinished request's next `Work` can be."""
        rows = 1 + self.output.next_draft_tokens.shape[1]
        bounds = []
        for request, work in zip(self.requests, self.shape.work, strict=True):
            if request.result.finish_reason is None:
                start = request.cached + 1 + min(work.num_drafts, max_depth)
                backlog = self._backlog_after(work)
                bounds.append((request, Work(work.slot, Phase.DECODE, start, rows, backlog)))
        return bounds

    def next_starts(self, requests: Sequence[Request]) -> Tensor:
        """For a decode step, [len(requests)]: where those really go on, with no read-back."""
        indices = {request: index for index, request in enumerate(self.requests)}
        lengths = self.output.new_tokens_lens
        known = [[indices[one] for one in requests], [one.cached for one in requests]]
        rows, starts = upload(known, lengths.device)
        return starts + lengths[rows]

    def record(self, drafting: DraftScheduler) -> None:
        """Waits for this step, but for no later one, and gives the requests what it made."""
        output = self.read_back().wait()
        tokens, lengths = output.new_tokens.tolist(), output.new_tokens_lens.tolist()
        failed, drafts = output.error.tolist(), output.verified_drafts.tokens.tolist()
        next_drafts = output.next_draft_tokens.tolist()
        for index, (request, work) in enumerate(zip(self.requests, self.shape.work, strict=True)):
            length = lengths[index]
            if request.result.finish_reason:
                continue
            if request in self.errors:
                request.finish("error", self.errors[request])
                continue
            # A failed request's last token came from the unusable row; those before it are sound.
            sound = tokens[index][: length - failed[index]]
            kept = request.extend(sound, _logprobs(request, output, index, len(sound)))
            if failed[index] and not request.result.finish_reason:
                request.finish("error", "the model's logits had a NaN, or allowed no token")
            if work.phase == Phase.DECODE:
                request.result.stats.record(_count(drafts[index]), min(kept, length - 1), kept)
            request.cached += length if work.phase == Phase.DECODE else work.num_rows
            request.decoding = work.phase != Phase.CHUNK
            request.waiting_drafts = _count(next_drafts[index])
            request.backlog = self._backlog_after(work)
        # The step has taken effect, so it must not be repeated for the sake of statistics.
        with suppress(torch.OutOfMemoryError):
            drafting.observe(self.shape, output)

    def _backlog_after(self, work: Work) -> int:
        return work.backlog + 1 if self.shape.defers else 0


class ReadBack:
    """A step's output on its way to the host. A copy leaves out the draft logits."""

    def __init__(self, output: WorkerOutput, is_overwritten: bool) -> None:
        device = output.new_tokens.device
        is_cuda = device.type == "cuda"
        if is_overwritten or device.type != "cpu":
            output = WorkerOutput(**{name: _to_host(one) for name, one in vars(output).items()})
        self._output = output
        self._arrived = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait(self) -> WorkerOutput:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._output


def _to_host(value: Tensor | Drafts | None) -> Any:
    if isinstance(value, Drafts):
        return Drafts(*map(_to_host, (value.tokens, value.parents, value.survival)))
    # From a GPU, a non-blocking copy lands in pinned memory.
    return None if value is None else value.to("cpu", non_blocking=value.is_cuda, copy=True)


def _count(drafts: list[int]) -> int:
    return len(drafts) - drafts.count(-1)


def _logprobs(
    request: Request, output: WorkerOutput, index: int, length: int
) -> list[TokenLogprobs]:
    if (top := request.params.logprobs) is None:
        return []
    assert output.logprobs is not None
    own = output.logprobs[index, :length].tolist()
    if not top:
        return [TokenLogprobs(logprob, {}) for logprob in own]
    assert output.top_tokens is not None
    assert output.top_logprobs is not None
    ids, values = output.top_tokens[index].tolist(), output.top_logprobs[index].tolist()
    return [
        TokenLogprobs(logprob, dict(zip(ids[rank][:top], values[rank], strict=False)))
        for rank, logprob in enumerate(own)
    ]
