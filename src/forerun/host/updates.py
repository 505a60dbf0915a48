"""A step's output, read back from the device and divided among its requests."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.host.drafts import Drafts
from forerun.host.step import Phase, SpecMetadata, StepShape, WorkerOutput


class RequestUpdate(NamedTuple):
    """What one step did for one request.

    Attributes:
        start: The position of its first row in the target's pass.
        new_tokens: What it emitted, before any stop or limit is applied.
        error: The logits or the host's verdict were unusable after `new_tokens`. End the request.
        drafts, parents, survival: The drafts that were verified, as in `Drafts`.
        path: The row that emitted each token: 0 is the root's, and draft j has row j + 1.
        next_drafts: The drafts that now wait.
        logprobs: If any request asks, each new token's, with the best tokens' by token.
        hidden_states: If a watcher asks, [rows, features]: the target's at the positions from
            `start` that the request keeps.
    """

    request_id: Any
    phase: Phase
    start: int
    new_tokens: list[int]
    error: bool
    drafts: list[int]
    parents: list[int]
    survival: list[float]
    path: list[int]
    next_drafts: list[int]
    logprobs: list[tuple[float, dict[int, float]]] | None
    hidden_states: Tensor | None


class ReadBack:
    """A copy of a step's output on its way to the CPU. It leaves out the draft logits."""

    def __init__(self, output: WorkerOutput, with_hidden_states: bool) -> None:
        fields = vars(output) | ({} if with_hidden_states else {"hidden_states": None})
        self._output = WorkerOutput(**{name: _to_cpu(value) for name, value in fields.items()})
        device = output.new_tokens.device
        is_cuda = device.type == "cuda"
        self._arrived = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait(self) -> WorkerOutput:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._output


def divide_output(
    step: SpecMetadata | StepShape, output: WorkerOutput, with_hidden_states: bool
) -> list[RequestUpdate]:
    """One update for each of the step's requests. Their `start` is the step's bound on it."""
    verified = output.verified_drafts
    tensors = [output.new_tokens, output.new_tokens_lens, output.error, output.path]
    tensors += [verified.tokens, verified.parents, verified.survival, output.next_draft_tokens]
    rows = zip(step.request_ids, step.work, *(tensor.tolist() for tensor in tensors), strict=False)
    updates, first_row = [], 0
    for index, (request_id, work, tokens, length, error, path, *drafted) in enumerate(rows):
        drafts, parents, survival, next_drafts = drafted
        # A failed request's last token came from the unusable row; those before it are sound.
        length -= error
        count, states = _count(drafts), None
        if with_hidden_states and output.hidden_states is not None:
            kept = path[:length] if work.phase == Phase.DECODE else list(range(work.num_rows))
            states = output.hidden_states[first_row:][kept]
            first_row += 1 + count if work.phase == Phase.DECODE else work.num_rows
        updates.append(
            RequestUpdate(
                request_id=request_id,
                phase=work.phase,
                start=work.start,
                new_tokens=tokens[:length],
                error=error,
                drafts=drafts[:count],
                parents=parents[:count],
                survival=survival[:count],
                path=path[:length],
                next_drafts=next_drafts[: _count(next_drafts)],
                logprobs=_logprobs(output, index, length),
                hidden_states=states,
            )
        )
    return updates


def _count(drafts: list[int]) -> int:
    return len(drafts) - drafts.count(-1)


def _logprobs(
    output: WorkerOutput, index: int, length: int
) -> list[tuple[float, dict[int, float]]] | None:
    if output.logprobs is None or output.top_tokens is None or output.top_logprobs is None:
        return None
    tensors = output.logprobs, output.top_tokens, output.top_logprobs
    rows = zip(*(tensor[index, :length].tolist() for tensor in tensors), strict=True)
    return [(own, dict(zip(tokens, values, strict=True))) for own, tokens, values in rows]


def _to_cpu(value: Tensor | Drafts | None) -> Any:
    if isinstance(value, Drafts):
        return Drafts(*map(_to_cpu, (value.tokens, value.parents, value.survival)))
    # From a GPU, a non-blocking copy lands in pinned memory.
    return None if value is None else value.to("cpu", non_blocking=value.is_cuda, copy=True)
