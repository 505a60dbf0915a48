"""Checks that hold for any worker in any host. Each raises an AssertionError that names a fault."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from forerun.config import SamplingParams
from forerun.host import Phase, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.testing.probes import FailingAllocation, no_read_back
from forerun.workers import PlainWorker, SpecWorkerBase

Run = Callable[[SpecWorkerBase, list[list[int]], list[SamplingParams]], list[list[int]]]
"""A host: completes the prompts with the given worker, and returns each one's new tokens."""

Around = Callable[[Callable[[], WorkerOutput], Any, SpecMetadata], WorkerOutput]

PROMPT_LENGTHS = (1, 13, 2, 21, 6)
NEW_TOKENS = 16
DISTRIBUTION_SAMPLES = 1500
DISTRIBUTION_TOKENS = 5
SIGNIFICANCE = 1e-5


@dataclass(frozen=True)
class Subject:
    """A worker in a host. The host's model should be tiny, and precise enough to flip no tie.

    Attributes:
        reference: Another host that runs the same target and drafter, such as a `Reference`.
    """

    worker: SpecWorkerBase
    run: Run
    vocab_size: int
    reference: Run | None = None

    def requests(self) -> tuple[list[list[int]], list[SamplingParams]]:
        generator = torch.Generator().manual_seed(0)
        prompts = [
            torch.randint(self.vocab_size, (length,), generator=generator).tolist()
            for length in PROMPT_LENGTHS
        ]
        options: list[dict[str, Any]] = [
            {"temperature": 0},
            {"temperature": 0.6, "frequency_penalty": 0.2},
            {"temperature": 0},
            {"top_k": 4, "top_p": 0.9},
            {"temperature": 0, "repetition_penalty": 1.2},
        ]
        return prompts, [
            SamplingParams(seed=seed, max_tokens=NEW_TOKENS, ignore_eos=True, **one)
            for seed, one in enumerate(options)
        ]

    def trace(self, around: Around | None = None, only: int | None = None) -> dict[Any, Any]:
        """Runs the requests, and maps each (prompt, position) to what was emitted and drafted."""
        prompts, params = self.requests()
        if only is not None:
            prompts, params = [prompts[only]], [params[only]]
        spy = _Spy(self.worker, around)
        self.run(spy, prompts, params)
        return spy.trace


class _Spy(SpecWorkerBase):
    """Runs a worker's steps through `around`, and notes what came of them."""

    def __init__(self, worker: SpecWorkerBase, around: Around | None = None) -> None:
        super().__init__(worker.config)
        self.worker, self._around = worker, around or (lambda call, metadata, step: call())
        self.trace: dict[Any, Any] = {}
        self._prompts: dict[int, tuple[int, ...]] = {}

    def needs(self, draft_model: Any) -> WorkerNeeds:
        return self.worker.needs(draft_model)

    def _forward_impl(self, *arguments: Any) -> WorkerOutput:
        attn_metadata, step = arguments[4:6]
        output = self._around(lambda: self.worker(*arguments), attn_metadata, step)
        for index, work in enumerate(step.work):
            if work.phase == Phase.LAST_CHUNK:
                prompt = step.requests.tokens[work.slot, : work.start + work.num_rows]
                self._prompts[work.slot] = tuple(prompt.tolist())
            if work.phase >= Phase.LAST_CHUNK:
                place = self._prompts[work.slot], work.start if work.phase == Phase.DECODE else 0
                rows = output.new_tokens[index], output.next_draft_tokens[index]
                self.trace[place] = [row[row >= 0].tolist() for row in rows]
        return output


def check_same_tokens(subject: Subject) -> None:
    """Greedy requests, and under `match` sampled ones too, give the tokens of plain decoding."""
    prompts, params = subject.requests()
    expected = subject.run(PlainWorker(), prompts, params)
    actual = subject.run(subject.worker, prompts, params)
    for one, ours, theirs in zip(params, actual, expected, strict=True):
        if one.temperature == 0 or subject.worker.config.method == "match":
            _require(ours == theirs, f"tokens differ from plain decoding: {ours}, not {theirs}")


def check_distribution(subject: Subject) -> None:
    """Sampled tokens are distributed as in plain decoding, by a two-sample chi-square test."""
    prompts = [subject.requests()[0][-1]] * DISTRIBUTION_SAMPLES
    samples = []
    for number, worker in enumerate([PlainWorker(), subject.worker]):
        seeds = range(number * len(prompts), (number + 1) * len(prompts))
        params = [
            SamplingParams(seed=s, max_tokens=DISTRIBUTION_TOKENS, ignore_eos=True) for s in seeds
        ]
        # Pairs of tokens, as a drafter's bias can cancel out in one position's totals.
        outputs = subject.run(worker, prompts, params)
        samples.append(
            [Counter(tuple(o[i : i + 2]) for o in outputs) for i in range(len(outputs[0]) - 1)]
        )
    for position, (theirs, ours) in enumerate(zip(*samples, strict=True), 1):
        cells = [(theirs[key], ours[key]) for key in theirs | ours if theirs[key] + ours[key] >= 10]
        statistic = sum((a - b) ** 2 / (a + b) for a, b in cells)
        chance = float(torch.special.gammaincc(*torch.tensor([len(cells) / 2, statistic / 2])))
        _require(
            chance > SIGNIFICANCE,
            f"the distribution differs from plain decoding at token {position} (p={chance:.1e})",
        )


def check_undeclared_fields(subject: Subject) -> None:
    """A step leaves every public attribute of the attention metadata as it was."""

    def around(call: Callable[[], WorkerOutput], metadata: Any, step: SpecMetadata) -> WorkerOutput:
        compare = _watch(metadata)
        output = call()
        compare("after a step")
        return output

    subject.trace(around)


def check_failures(subject: Subject) -> None:
    """Wherever memory runs out, the metadata is restored, and a repeat gives the same results."""
    steps = itertools.count()

    def around(call: Callable[[], WorkerOutput], metadata: Any, step: SpecMetadata) -> WorkerOutput:
        compare = _watch(metadata)
        # One step fails at every operation in turn; the others at a few.
        number = next(steps)
        index, stride = (0, 1) if number == 4 else (number * 29 % 97, 97)
        while True:
            try:
                # Recovering from a failure in `commit_path` takes the target's pass too.
                with FailingAllocation(index, spare="commit_path"):
                    return call()
            except torch.OutOfMemoryError:
                compare("after a failure")
            index += stride

    _compare_traces(subject.trace(around), subject.trace(), "repeating a failed step changes")


def check_slot_isolation(subject: Subject) -> None:
    """A step touches no other slot, and a request's neighbours and predecessors don't count."""

    def around(call: Callable[[], WorkerOutput], metadata: Any, step: SpecMetadata) -> WorkerOutput:
        table = step.requests
        others = sorted(set(range(table.padding_slot)) - {work.slot for work in step.work})
        before = {name: buffer[others] for name, buffer in table.buffers.items()}
        output = call()
        for name, rows in before.items():
            unchanged = torch.allclose(table.buffers[name][others], rows, 0, 0, equal_nan=True)
            _require(unchanged, f"slot isolation: the step wrote to `{name}` of another slot")
        return output

    together = subject.trace(around)
    alone: dict[Any, Any] = {}
    for index in range(len(PROMPT_LENGTHS)):
        alone |= subject.trace(around, only=index)
    _compare_traces(together, alone, "slot isolation: running beside other requests changes")


def check_no_read_back(subject: Subject) -> None:
    """A decode step never makes the host wait for the device."""

    def around(call: Callable[[], WorkerOutput], metadata: Any, step: SpecMetadata) -> WorkerOutput:
        decodes = all(work.phase in (Phase.DECODE, Phase.PADDING) for work in step.work)
        with no_read_back() if decodes else nullcontext():
            return call()

    subject.trace(around)


def check_drafts(subject: Subject) -> None:
    """The drafter is alive, and drafts what it does in the reference host, if there is one.

    No other check notices a broken drafter, which only has fewer drafts accepted.
    """
    states: list[Tensor] = []

    def keep(drafter: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            states.append(output.flatten(0, -2)[0].clone())

    with ExitStack() as hooks:

        class Watching(_Spy):
            def needs(self, draft_model: Any) -> WorkerNeeds:
                if isinstance(draft_model, nn.Module):
                    hooks.enter_context(draft_model.register_forward_hook(keep))
                return super().needs(draft_model)

        subject.run(spy := Watching(subject.worker), *subject.requests())
    is_alive = not states or any((each - states[0]).abs().max() > 0 for each in states)
    _require(is_alive, "the drafter is dead: its output is NaN, or the same whatever its input")
    if subject.reference is not None:
        expected = replace(subject, run=subject.reference).trace()
        _compare_traces(spy.trace, expected, "against the reference, this host changes")


CHECKS: Sequence[Callable[[Subject], None]] = (
    check_undeclared_fields,
    check_no_read_back,
    check_same_tokens,
    check_slot_isolation,
    check_failures,
    check_distribution,
    check_drafts,
)


def _compare_traces(actual: dict[Any, Any], expected: dict[Any, Any], fault: str) -> None:
    for place, wanted in expected.items():
        found = actual.get(place)
        _require(found == wanted, f"{fault} the [emitted, drafted] tokens: {found}, not {wanted}")


def _watch(metadata: Any) -> Callable[[str], None]:
    """Returns a comparison with the present. Float tensors may change, since they are caches."""
    names = [name for name in dir(metadata) if not name.startswith("_")]
    before = {name: getattr(metadata, name) for name in names}
    before = {name: value for name, value in before.items() if not callable(value)}
    contents: dict[str, Any] = {
        name: value.clone() if isinstance(value, Tensor) else copy(value)
        for name, value in before.items()
        if isinstance(value, list | tuple | int | float | str)
        or (isinstance(value, Tensor) and not value.is_floating_point())
    }

    def compare(when: str) -> None:
        for name, value in before.items():
            now = getattr(metadata, name)
            if name not in contents:
                is_same = now is value
            elif isinstance(value, Tensor):
                is_same = now is value and torch.equal(now, contents[name])
            else:
                is_same = now == contents[name]
            is_declared = name in metadata.spec_dec_fields
            fault = "wasn't restored" if is_declared else "changed, but isn't in spec_dec_fields"
            _require(is_same, f"{when}, attn_metadata.{name} {fault}")
        added = {name for name in dir(metadata) if not name.startswith("_")} - set(names)
        _require(
            not added, f"{when}, attn_metadata has gained {sorted(added)}, outside spec_dec_fields"
        )

    return compare


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)
