"""A host for checking workers, which needs no model of yours."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.config import SamplingParams
from forerun.host import (
    Phase,
    RequestTable,
    StepShape,
    Work,
    WorkerOutput,
    lay_out_step,
    shape_step,
)
from forerun.host.graphs import StepGraphs, capture_on_cuda
from forerun.testing.checks import CHECKS, Subject
from forerun.testing.probes import capture_on_cpu
from forerun.testing.toy_model import DEPTH, VOCAB_SIZE, WIDTH, ToyAttention, ToyModel
from forerun.workers import SpecWorkerBase

CHUNK = 8


@dataclass
class _Request:
    prompt: list[int]
    params: SamplingParams
    output: list[int] = field(default_factory=list)
    drafts: list[list[int]] = field(default_factory=list)
    cached: int = 0

    def work(self, slot: int) -> Work:
        if self.output:
            return Work(slot, Phase.DECODE, self.cached, 1 + len(self.drafts[-1]))
        remaining = len(self.prompt) - self.cached
        phase = Phase.CHUNK if remaining > CHUNK else Phase.LAST_CHUNK
        return Work(slot, phase, self.cached, min(remaining, CHUNK))


class ToyHost:
    """Prefills in chunks, reuses slots, and now and then leaves a request out of a step.

    Attributes:
        model: It makes draft models too: `mtp_drafter()` and `dspark_drafter()`.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.model = ToyModel(device)

    def subject(self, worker: SpecWorkerBase, draft_model: Any = None) -> Subject:
        def run(
            worker: SpecWorkerBase, prompts: list[list[int]], params: list[SamplingParams]
        ) -> list[list[int]]:
            return [request.output for request in self.run(worker, draft_model, prompts, params)]

        return Subject(worker, run, VOCAB_SIZE)

    @torch.no_grad()
    def run(
        self,
        worker: SpecWorkerBase,
        draft_model: Any,
        prompts: list[list[int]],
        params: list[SamplingParams],
        use_graphs: bool = False,
    ) -> list[_Request]:
        needs, device = worker.needs(draft_model), self.model.device
        num_slots = max(3, len(prompts) // 4)
        longest = max(map(len, prompts)) + max(one.max_tokens or 0 for one in params)
        table = RequestTable(needs, num_slots, longest + needs.max_drafts + 1, VOCAB_SIZE, device)
        cells = table.max_seq_len + needs.max_drafts + needs.lookahead_cells + 1
        size = (DEPTH + needs.draft_caches, num_slots + 1, cells, 2 * WIDTH)
        caches = torch.full(size, torch.nan, dtype=torch.float64, device=device)
        forward = partial(self._forward, worker, draft_model, table, caches)
        graphs = StepGraphs(table, forward, capture_on_cuda() if caches.is_cuda else capture_on_cpu)

        requests = [_Request(*request) for request in zip(prompts, params, strict=True)]
        waiting, running, steps = deque(requests), dict[int, _Request](), 0
        while waiting or running:
            for slot in set(range(num_slots)) - set(running):
                if waiting:
                    running[slot] = request = waiting.popleft()
                    table.admit(slot, request.prompt, request.params)
            steps += 1
            slots = sorted(running)[len(running) > 1 and steps % 3 == 0 :]
            shape = shape_step(table, [running[slot].work(slot) for slot in slots])
            if use_graphs and graphs.can_run(shape):
                output = graphs.run(shape)
            else:
                output = forward(shape, torch.tensor(shape.work, device=device))
            rows = output.new_tokens.tolist(), output.next_draft_tokens.tolist()
            for work, *both in zip(shape.work, *rows, strict=False):
                emitted, drafts = ([token for token in row if token >= 0] for row in both)
                request = running[work.slot]
                request.output = (request.output + emitted)[: request.params.max_tokens]
                request.drafts.append(drafts)
                request.cached += len(emitted) if work.phase == Phase.DECODE else work.num_rows
                if len(request.output) == request.params.max_tokens:
                    table.release(work.slot)
                    del running[work.slot]
        return requests

    def _forward(
        self,
        worker: SpecWorkerBase,
        draft_model: Any,
        table: RequestTable,
        caches: Tensor,
        shape: StepShape,
        work: Tensor,
    ) -> WorkerOutput:
        step = lay_out_step(table, shape, work)
        attention = ToyAttention(caches, step.layout)
        inputs = step.input_ids, step.position_ids
        states = self.model(*inputs, attention)
        hidden = torch.cat([states[layer] for layer in table.needs.feature_layers], dim=1)
        logits = self.model.vocabulary.head(states["final"][step.logit_rows])
        return worker(*inputs, hidden, logits, attention, step, draft_model)


def check_graph_replay(host: ToyHost, worker: SpecWorkerBase, draft_model: Any = None) -> None:
    """Decode steps that are padded, captured once and replayed give what eager ones give.

    On a GPU the graphs are CUDA's. On the CPU, recorded operations are replayed in the same way.
    """
    prompts, params = host.subject(worker).requests()
    eager, replayed = (host.run(worker, draft_model, prompts, params, on) for on in (False, True))
    for theirs, ours in zip(eager, replayed, strict=True):
        if (ours.output, ours.drafts) != (theirs.output, theirs.drafts):
            raise AssertionError(
                "graph replay gives other tokens or drafts than eager steps: the worker uses a "
                "Python value that changes between steps"
            )


def check_worker(
    worker: SpecWorkerBase,
    make_draft_model: Callable[[ToyModel], Any] = lambda model: None,
    device: torch.device | str = "cpu",
) -> None:
    """Runs every check on a worker, in a `ToyHost`."""
    host = ToyHost(device)
    draft_model = make_draft_model(host.model)
    for check in CHECKS:
        check(host.subject(worker, draft_model))
    check_graph_replay(host, worker, draft_model)
