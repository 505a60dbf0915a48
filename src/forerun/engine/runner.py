"""Launching one step of the engine: the target's pass, and the worker."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.attention import AttentionBackend
from forerun.engine.launched import LaunchedStep
from forerun.engine.masks import StepMasks
from forerun.engine.request import Request
from forerun.host import (
    DraftScheduler,
    Phase,
    RequestTable,
    SpecMetadata,
    StepShape,
    Work,
    WorkerOutput,
    lay_out_step,
    shape_step,
)
from forerun.host.graphs import Capture, StepGraphs
from forerun.host.plan import split_budget
from forerun.kernels.upload import upload
from forerun.workers import SpecWorkerBase, phase

Batch = Sequence[tuple[Request, Work]]


def like_with_like(work: Work) -> tuple[int, int]:
    """The order of a step's requests. Attention pads neighbours to a common shape."""
    return work.num_rows, work.start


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

    def launch(
        self, batch: Batch, drafting: DraftScheduler, after: LaunchedStep | None = None
    ) -> LaunchedStep:
        """Hands a scheduled step to the device. If it runs out of memory, nothing has changed.

        Args:
            after: The unrecorded step before this one, if `batch` is its `next_bounds`.
        """
        draft_len, budget = drafting.plan(len(batch))
        if budget and len(batch) > 1 and self._is_eager_on_cpu:
            batch = self._with_exact_rows(batch, budget)
        batch = sorted(batch, key=lambda entry: like_with_like(entry[1]))
        requests, work = zip(*batch, strict=True)
        shape = self.shape(work, draft_len, budget)
        if any(request.token_mask for request in requests):
            masks = StepMasks(requests)
            output = self.forward(shape, upload(shape.work, self.table.device), masks)
            return LaunchedStep(requests, shape, output, masks.errors, is_graphed=False)
        output = self.execute(shape, None if after is None else after.next_starts(requests))
        return LaunchedStep(requests, shape, output, {}, self._graphs_for(shape) is not None)

    def execute(self, shape: StepShape, starts: Tensor | None = None) -> WorkerOutput:
        """Runs a step as a graph if it can be one, and otherwise eagerly. The host doesn't wait.

        Args:
            starts: As in `StepGraphs.run`, and only for a graph.
        """
        if (graphs := self._graphs_for(shape)) is not None:
            return graphs.run(shape, starts)
        assert starts is None
        return self.forward(shape, upload(shape.work, self.table.device))

    def warm_up(self, shape: StepShape) -> None:
        """Runs a dummy run until `execute` has nothing left to compile or capture for it."""
        self.execute(shape)
        while (graphs := self._graphs_for(shape)) is not None and not graphs.is_captured(shape):
            self.execute(shape)

    def dummy_shapes(self) -> list[StepShape]:
        """Decode steps for an engine that has no request yet, and so writes to no real page.

        They are one request that drafts, one that doesn't, and the largest batch: a model may
        choose its kernels by the number of rows.
        """
        needs = self.table.needs
        work = [
            Work(slot, Phase.DECODE, 0, 1 + needs.max_drafts)
            for slot in range(self.table.padding_slot)
        ]
        return [
            self.shape(work[:1], needs.max_depth, None),
            self.shape(work[:1], 0, 0),
            self.shape(work, needs.max_depth, None),
        ]

    @property
    def _is_eager_on_cpu(self) -> bool:
        return self.table.device.type == "cpu" and self.graphs is None

    def _graphs_for(self, shape: StepShape) -> StepGraphs | None:
        return self.graphs if StepGraphs.can_run(shape) else None

    def _with_exact_rows(self, batch: Batch, budget: int) -> Batch:
        """A CPU's attention pays for a request's bound on rows, and reading the shares is free."""
        if budget >= sum(work.num_drafts for _, work in batch):
            return batch
        fitted = shape_step(self.table, [work for _, work in batch]).work
        slots, offered = torch.tensor([(work.slot, work.num_drafts) for work in fitted]).T
        shares = split_budget(self.table.draft_survival[slots], offered, budget).tolist()
        return [
            (request, work._replace(num_rows=work.num_rows - work.num_drafts + share))
            for (request, work), share in zip(batch, shares, strict=True)
        ]

    def shape(self, work: Sequence[Work], draft_len: int, budget: int | None) -> StepShape:
        return shape_step(self.table, work, draft_len=draft_len, draft_budget=budget, defer=True)

    def forward(
        self, shape: StepShape, work: Tensor, masks: StepMasks | None = None
    ) -> WorkerOutput:
        """The device's part of a step. Only `masks` makes it read anything back."""
        # Inference mode takes a tenth off a CPU's small step. Sharded tensors don't work in it.
        is_quicker = self._is_eager_on_cpu and self.table.ranks is None
        with torch.inference_mode() if is_quicker else nullcontext():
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
