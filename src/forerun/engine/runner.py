"""Running one step of the engine on the device: the target's pass, and the worker."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.attention import AttentionBackend, PagedAttention
from forerun.engine.masks import StepMasks
from forerun.host import Phase, SpecMetadata, StepShape, Work, WorkerOutput
from forerun.host.graphs import Capture, StepGraphs
from forerun.kernels.upload import upload
from forerun.speculator import Speculator
from forerun.workers import phase


class Runner:
    def __init__(
        self,
        target: Target,
        speculator: Speculator,
        attention: AttentionBackend,
        forced_acceptance: float | None,
    ) -> None:
        self.target, self.speculator, self.attention = target, speculator, attention
        self._forced_acceptance = forced_acceptance
        self.graphs: StepGraphs | None = None

    def use_graphs(self, capture: Capture) -> None:
        """From now on, replays decode steps that have no token mask."""
        self.graphs = StepGraphs(self.speculator.table, self.forward, capture)

    def graphs_for(self, shape: StepShape) -> StepGraphs | None:
        return self.graphs if StepGraphs.can_run(shape) else None

    def execute(
        self, shape: StepShape, starts: Tensor | None = None, masks: StepMasks | None = None
    ) -> WorkerOutput:
        """Runs a step as a graph if it can be one, and otherwise eagerly.

        Args:
            starts: As in `StepGraphs.run`, and only for a graph.
        """
        if masks is None and (graphs := self.graphs_for(shape)) is not None:
            return graphs.run(shape, starts)
        assert starts is None
        return self.forward(shape, upload(shape.work, self.target.device), masks)

    def warm_up(self, shape: StepShape) -> None:
        """Repeats a dummy run until `execute` has nothing left to compile or capture for it."""
        self.execute(shape)
        while (graphs := self.graphs_for(shape)) is not None and not graphs.is_captured(shape):
            self.execute(shape)

    def dummy_shapes(self) -> list[StepShape]:
        """Decode steps for an engine that has no request yet, and so writes to no real page.

        They are one request that drafts, one that doesn't, and the largest batch: a model may
        choose its kernels by the number of rows.
        """
        speculator, needs = self.speculator, self.speculator.needs
        slots = range(speculator.max_batch_size)
        work = [Work(slot, Phase.DECODE, 0, 1 + needs.max_drafts) for slot in slots]
        return [
            speculator.shape(work[:1], needs.max_depth),
            speculator.shape(work[:1], 0, 0),
            speculator.shape(work, needs.max_depth),
        ]

    def forward(
        self, shape: StepShape, work: Tensor, masks: StepMasks | None = None
    ) -> WorkerOutput:
        """The device's part of a step. Only `masks` makes it read anything back."""
        # Inference mode takes a tenth off a CPU's small step. Sharded tensors don't work in it.
        is_quicker = work.is_cpu and self.graphs is None and self.target.ranks is None
        with torch.inference_mode() if is_quicker else nullcontext():
            step = self.speculator.lay_out(shape, work)
            bitmask = None if masks is None else masks.bitmask(step)
            step = replace(step, bitmask=bitmask, forced_acceptance=self._forced_acceptance)
            return self.speculator.run(step, *self.target_pass(step))

    def target_pass(self, step: SpecMetadata) -> tuple[Tensor, Tensor, PagedAttention]:
        """Runs the target. Returns its features, its logits, and the step's attention."""
        attention, speculator = self.attention.metadata(step), self.speculator
        inputs = step.input_ids, step.position_ids, attention, step.logit_rows
        with phase("target"):
            hidden, logits = self.target(*inputs, speculator.needs.feature_layers)
            if self.target.shards is not None:
                logits = self.target.shards.join(logits, step, speculator.worker.config.method)
        return hidden, logits, attention
