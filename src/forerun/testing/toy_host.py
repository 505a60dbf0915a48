"""A host for checking workers, which needs no model of yours."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.config import SamplingParams
from forerun.host import RequestUpdate, StepShape, WorkerOutput
from forerun.host.graphs import StepGraphs, capture_on_cuda
from forerun.speculator import Speculator
from forerun.testing.checks import CHECKS, Subject
from forerun.testing.probes import capture_on_cpu
from forerun.testing.toy_model import ToyAttention, ToyModel
from forerun.workers import SpecWorkerBase

CHUNK = 8


class ToyHost:
    """Prefills in chunks, reuses slots, and now and then leaves a request out of a step.

    Attributes:
        model: It makes draft models too: `mtp_drafter()` and `dspark_drafter()`.
    """

    def __init__(self, device: torch.device | str = "cpu", model: Any = None) -> None:
        self.model = model or ToyModel(device)

    def subject(self, worker: SpecWorkerBase, draft_model: Any = None) -> Subject:
        def run(
            worker: SpecWorkerBase, prompts: list[list[int]], params: list[SamplingParams]
        ) -> list[list[int]]:
            return self.run(worker, draft_model, prompts, params)[0]

        return Subject(worker, run, self.model.vocab_size)

    @torch.no_grad()
    def run(
        self,
        worker: SpecWorkerBase,
        draft_model: Any,
        prompts: list[list[int]],
        params: list[SamplingParams],
        use_graphs: bool = False,
    ) -> tuple[list[list[int]], list[RequestUpdate]]:
        """Returns each request's new tokens, and all that the steps reported."""
        needs, device = worker.needs(draft_model), self.model.device
        batch = max(3, len(prompts) // 4)
        longest = max(map(len, prompts)) + max(one.max_tokens or 0 for one in params)
        max_seq_len = longest + needs.max_drafts + 1
        speculator = Speculator(
            worker, draft_model, batch, max_seq_len, self.model.vocab_size, device
        )
        cells = max_seq_len + needs.max_drafts + needs.lookahead_cells + 1
        size = (
            len(self.model.layers) + needs.draft_caches,
            batch + 1,
            cells,
            self.model.cache_width,
        )
        caches = torch.full(size, torch.nan, dtype=torch.float64, device=device)
        forward = partial(self._forward, speculator, caches)
        capture = capture_on_cuda() if caches.is_cuda else capture_on_cpu
        graphs = StepGraphs(speculator.table, forward, capture)

        outputs: dict[Any, list[int]] = {index: [] for index in range(len(prompts))}
        waiting, updates, steps = deque(outputs), [], 0
        while waiting or speculator.requests:
            while waiting and len(speculator.requests) < batch:
                index = waiting.popleft()
                speculator.add(index, prompts[index], params[index])
            steps += 1
            running: list[Any] = list(speculator.requests)
            scheduled = running[len(running) > 1 and steps % 3 == 0 :]
            shape = speculator.plan({one: None if outputs[one] else CHUNK for one in scheduled})
            if use_graphs and graphs.can_run(shape):
                output = graphs.run(shape)
            else:
                output = forward(shape, torch.tensor(shape.work, device=device))
            for update in speculator.record(shape, output):
                updates.append(update)
                index = update.request_id
                outputs[index] = (outputs[index] + update.new_tokens)[: params[index].max_tokens]
                if len(outputs[index]) == params[index].max_tokens or update.error:
                    speculator.remove(index)
        return list(outputs.values()), updates

    def _forward(
        self, speculator: Speculator, caches: Tensor, shape: StepShape, work: Tensor
    ) -> WorkerOutput:
        step = speculator.lay_out(shape, work)
        attention = ToyAttention(caches, step.layout, len(self.model.layers))
        states = self.model(step.input_ids, step.position_ids, attention)
        hidden = torch.cat([states[layer] for layer in speculator.needs.feature_layers], dim=1)
        logits = self.model.vocabulary.head(states["final"][step.logit_rows])
        return speculator.run(step, hidden, logits, attention)


def check_graph_replay(host: ToyHost, worker: SpecWorkerBase, draft_model: Any = None) -> None:
    """Decode steps that are padded, captured once and replayed give what eager ones give.

    On a GPU the graphs are CUDA's. On the CPU, recorded operations are replayed in the same way.
    """
    prompts, params = host.subject(worker).requests()
    eager, replayed = (host.run(worker, draft_model, prompts, params, on) for on in (False, True))
    for theirs, ours in zip(eager[1], replayed[1], strict=True):
        if (ours.new_tokens, ours.next_drafts) != (theirs.new_tokens, theirs.next_drafts):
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
