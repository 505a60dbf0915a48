"""One step of the engine: the target's pass, the worker, and recording what they gave."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.attention import AttentionBackend
from forerun.engine.masks import StepMasks
from forerun.engine.request import Request
from forerun.engine.results import TokenLogprobs
from forerun.host import (
    DraftScheduler,
    Phase,
    RequestTable,
    SpecMetadata,
    StepShape,
    Work,
    WorkerOutput,
    lay_out_step,
    plan_step,
    shape_step,
)
from forerun.host.graphs import Capture, StepGraphs
from forerun.workers import SpecWorkerBase, phase

Batch = Sequence[tuple[Request, Work]]


class Runner:
    def __init__(
        self,
        target: Target,
        worker: SpecWorkerBase,
        draft_model: Any,
        table: RequestTable,
        attention: AttentionBackend,
        forced_acceptance: float | None,
    ) -> None:
        self.target, self.worker, self.draft_model = target, worker, draft_model
        self.table, self.attention = table, attention
        self._forced_acceptance = forced_acceptance
        self.graphs: StepGraphs | None = None

    def use_graphs(self, capture: Capture) -> None:
        """From now on, replays decode steps that have no token mask."""
        self.graphs = StepGraphs(self.table, self.forward, capture)

    def run(self, batch: Batch, drafting: DraftScheduler) -> None:
        """Runs a scheduled step. If it runs out of memory, nothing has changed."""
        draft_len, budget = drafting.plan(len(batch))
        if budget and len(batch) > 1 and self.table.device.type == "cpu" and self.graphs is None:
            batch = self._with_exact_rows(batch, budget)
        # Attention pads neighbours to a common shape, so put like with like.
        batch = sorted(batch, key=lambda entry: (entry[1].num_rows, entry[1].start))
        requests, work = zip(*batch, strict=True)
        shape = self.shape(work, draft_len, budget)
        masks = StepMasks(requests) if any(request.token_mask for request in requests) else None
        if self.graphs is not None and masks is None and self.graphs.can_run(shape):
            output = self.graphs.run(shape)
        else:
            output = self.forward(shape, torch.tensor(shape.work, device=self.table.device), masks)
        _record(requests, shape, output, masks.errors if masks else {})
        # The step has taken effect, so it must not be repeated for the sake of statistics.
        with suppress(torch.OutOfMemoryError):
            drafting.observe(shape, output)

    def _with_exact_rows(self, batch: Batch, budget: int) -> Batch:
        """A CPU's attention pays for a request's bound on rows, and reading the shares is free."""
        step = plan_step(self.table, [work for _, work in batch], draft_budget=budget)
        counts = zip(batch, step.layout.row_counts.tolist(), strict=True)
        return [(request, work._replace(num_rows=rows)) for (request, work), rows in counts]

    def shape(self, work: Sequence[Work], draft_len: int, budget: int | None) -> StepShape:
        return shape_step(self.table, work, draft_len=draft_len, draft_budget=budget, defer=True)

    def forward(
        self, shape: StepShape, work: Tensor, masks: StepMasks | None = None
    ) -> WorkerOutput:
        """The device's part of a step. Only `masks` makes it read anything back."""
        step = lay_out_step(self.table, shape, work)
        bitmask = None if masks is None else masks.bitmask(step)
        step = replace(step, bitmask=bitmask, forced_acceptance=self._forced_acceptance)
        return self.worker(*self.target_pass(step))

    def target_pass(self, step: SpecMetadata) -> tuple[Any, ...]:
        """Runs the target, and returns the worker's arguments."""
        attention = self.attention.metadata(step)
        inputs = step.input_ids, step.position_ids
        with phase("target"):
            features = self.table.needs.feature_layers
            hidden, logits = self.target(*inputs, attention, step.logit_rows, features)
            if self.target.shards is not None:
                logits = self.target.shards.join(logits, step, self.worker.config.method)
        return *inputs, hidden, logits, attention, step, self.draft_model


def _record(
    requests: Sequence[Request],
    step: StepShape,
    output: WorkerOutput,
    errors: dict[Request, str],
) -> None:
    tokens, lengths = output.new_tokens.tolist(), output.new_tokens_lens.tolist()
    failed = output.error.tolist()
    drafts, next_drafts = output.verified_drafts.tokens.tolist(), output.next_draft_tokens.tolist()
    for index, (request, work) in enumerate(zip(requests, step.work, strict=True)):
        length = lengths[index]
        if request in errors:
            request.finish("error", errors[request])
            continue
        # The last token of a failed request came from the unusable row; those before it are sound.
        sound = tokens[index][: length - failed[index]]
        kept = request.extend(sound, _logprobs(request, output, index, len(sound)))
        if failed[index] and not request.result.finish_reason:
            request.finish("error", "the model's logits had a NaN, or allowed no token")
        if work.phase == Phase.DECODE:
            request.result.stats.record(_count(drafts[index]), min(kept, length - 1), kept)
        request.cached += length if work.phase == Phase.DECODE else work.num_rows
        request.decoding = work.phase != Phase.CHUNK
        request.waiting_drafts = _count(next_drafts[index])
        request.backlog = work.backlog + 1 if step.defers else 0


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
