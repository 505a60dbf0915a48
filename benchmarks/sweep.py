"""Tries other values of the kernels' untuned constants, one at a time, and prints the best.

A value's score is the geometric mean of its times, in a CUDA graph with a cold L2, over the cases
that the constant bears on. It counts only if the results stay right. `rehearse` uses tiny cases
and one other value; without a GPU it runs in Triton's interpreter, and times nothing.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks import attention
from benchmarks.results import Record, Results, add_out_option
from benchmarks.verify import cases, contenders
from benchmarks.verify.interpreter import interpreted
from benchmarks.verify.timing import time_in_graph
from forerun.kernels.verify import schedule

Case = cases.Case | attention.Case


class Constant(NamedTuple):
    """`use` puts one of `values` in force. `present` is None if it depends on the shape."""

    name: str
    values: Sequence[int]
    cases: Sequence[Case]
    use: Callable[[int], AbstractContextManager[Any]]
    present: int | None = None


def constants() -> Iterator[Constant]:
    # Triton decides whether to interpret as it is imported.
    from forerun.kernels.attention.triton_backend import config as tuning

    def of(module: Any, name: str, values: Sequence[int], cases: Sequence[Case]) -> Constant:
        title = f"{'verify' if module is schedule else 'attention'} {name}"
        return Constant(title, values, cases, partial(_set, module, name), getattr(module, name))

    def verify(sampling: str, *batches: int) -> list[Case]:
        return [cases.Case(151_936, size, "chain-7", sampling, "match", 0.8) for size in batches]

    def override(field: str, value: int) -> AbstractContextManager[Any]:
        configure = tuning.configure
        return mock.patch.object(
            tuning, "configure", lambda *shape: configure(*shape)._replace(**{field: value})
        )

    sampled = verify("temperature", 1, 8, 64)
    truncated = verify("top-k-p", 1, 64) + verify("top-p-heavy", 1)
    decode = [attention.Case("decode", batch, 1, 16_384) for batch in (1, 32)]
    decode += [attention.Case("decode", batch, 1, 1024) for batch in (1, 128)]
    yield of(schedule, "SERIAL_ROWS_PER_LEVEL", (16, 64, 256), verify("temperature", 16, 64, 128))
    yield of(schedule, "RESIDENT_PROGRAMS", (192, 768), sampled)
    yield of(schedule, "MAX_TILES_PER_PROGRAM", (4, 20), sampled)
    yield of(tuning, "RESIDENT_WARPS", (4, 16), decode)
    yield of(tuning, "LONG_SPLIT", (512, 4096), decode)
    yield of(tuning, "WAVES", (1, 4), decode)
    # Each value from here on is a compilation.
    yield of(tuning, "MAX_SPLITS", (16, 128), decode)
    yield of(schedule, "TILE_BLOCKS", (8, 16), sampled)
    yield of(schedule, "LEAN_REGISTERS", (64, 128), sampled)
    yield of(schedule, "PIVOTS", (2, 8), truncated)
    yield of(schedule, "GATHER_BLOCKS", (8, 32), truncated)
    yield of(schedule, "AMPLE_REGISTERS", (96, 255), truncated)
    trees = [attention.Case("tree", batch, 32, 4096) for batch in (1, 16)]
    for phase in (decode, trees, [attention.Case("prefill", 1, 2048, 2048)]):
        for field, values in {"block": (32, 64, 128), "warps": (4, 8), "stages": (3, 7)}.items():
            name = f"attention {phase[0].phase} {field}"
            yield Constant(name, values, phase, partial(override, field))


@contextmanager
def _set(module: Any, name: str, value: int) -> Iterator[None]:
    schedule.configure.cache_clear()
    with mock.patch.object(module, name, value):
        yield
    schedule.configure.cache_clear()


def sweep(constant: Constant, device: str) -> Record:
    calls = [_prepare(case, device) for case in constant.cases]
    expected = [call().float() for call in calls]

    def score(value: int | None) -> Record:
        with nullcontext() if value is None else constant.use(value):
            # A failure must end inside, so that the value is taken back.
            return contenders.attempt(partial(_score, calls, expected, device))

    scores = {"present": score(None)} | {str(value): score(value) for value in constant.values}
    return {"constant": constant.name, "present": constant.present, "scores": scores}


def _prepare(case: Case, device: str) -> Callable[[], Tensor]:
    if isinstance(case, attention.Case):
        return attention.Inputs(case, device).ours()
    return contenders.forerun(cases.make_inputs(case, device))


def _score(calls: list[Callable[[], Tensor]], expected: list[Tensor], device: str) -> Record:
    for call, wanted in zip(calls, expected, strict=True):
        if not (call() - wanted).abs().max() <= attention.TOLERANCE * wanted.abs().max():
            raise ValueError("gives other results")
    if device != "cuda":
        return {}
    times = [time_in_graph(call)["graph_us"] for call in calls]
    return {"graph_us": geometric_mean(times), "each_us": times}


def verdict(record: Record) -> str:
    times = {value: one["graph_us"] for value, one in record["scores"].items() if "graph_us" in one}
    if "present" not in times:
        return f"{record['constant']}: not timed"
    best = min(times, key=times.__getitem__)
    if best == "present":
        return f"{record['constant']}: the present value is best"
    return f"{record['constant']}: {best} is {times['present'] / times[best]:.2f} times as fast"


def _tiny(constant: Constant) -> Constant:
    case = constant.cases[0]
    if isinstance(case, attention.Case):
        case = replace(case, batch=1, rows=min(case.rows, 8), cells=32)
    else:
        case = replace(case, vocab=512, batch=1, shape="chain-1")
    return constant._replace(values=constant.values[:1], cases=[case])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("command", choices=["gpu", "rehearse"])
    add_out_option(parser)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    is_rehearsal = options.command == "rehearse"
    if device == "cpu":
        if not is_rehearsal:
            parser.error("there is no CUDA device; `rehearse` runs without one")
        os.environ["TRITON_INTERPRET"] = "1"
    results = Results(options.out, "sweep-rehearsal" if is_rehearsal else "sweep", device)
    for constant in constants():
        constant = _tiny(constant) if is_rehearsal else constant
        with interpreted() if device == "cpu" else nullcontext():
            record = results.add(sweep(constant, device))
        print(verdict(record), flush=True)
        if is_rehearsal and any("error" in score for score in record["scores"].values()):
            raise SystemExit(f"{constant.name} failed")


if __name__ == "__main__":
    main()
