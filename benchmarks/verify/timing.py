"""Times every contender on a case: eagerly and in a CUDA graph, each time with a cold L2."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.verify.cases import Case, Inputs, make_inputs
from benchmarks.verify.contenders import OURS, Contender, Step, attempt, contenders_for
from benchmarks.verify.interpreter import interpreted

REPEATS = 20
FLUSH_BYTES = 256 * 2**20


def measure(case: Case, device: str, nvcc: bool = False) -> dict[str, Any]:
    """On the CPU this is a rehearsal in the interpreter: everything runs, and nothing is timed."""
    inputs = make_inputs(case, device)
    run = _time if device == "cuda" else _rehearse
    results = {
        c.name: attempt(functools.partial(run, c, inputs)) for c in contenders_for(case, nvcc)
    }
    return {**dataclasses.asdict(case), "logits_bytes": inputs.logits.nbytes, "results": results}


def speedup(record: dict[str, Any], mode: str) -> tuple[float, str] | None:
    """Ours over the fastest peer that ran in `mode`, and that peer's name."""
    times = {name: result[mode] for name, result in record["results"].items() if mode in result}
    ours = times.pop(OURS, None)
    if ours is None or not times:
        return None
    fastest = min(times, key=times.__getitem__)
    return times[fastest] / ours, fastest


def _tokens_per_step(contender: Contender, step: Step) -> dict[str, Any]:
    return {"tokens_per_step": step().float().mean().item() + 1 - contender.bonus}


def _rehearse(contender: Contender, inputs: Inputs) -> dict[str, Any]:
    with interpreted():
        return _tokens_per_step(contender, contender.prepare(inputs))


def _time(contender: Contender, inputs: Inputs) -> dict[str, Any]:
    torch.cuda.empty_cache()
    step = contender.prepare(inputs)
    result = _tokens_per_step(contender, step)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    result["scratch_bytes"] = torch.cuda.max_memory_allocated() - held
    result["eager_us"] = _median_with_cold_cache(functools.partial(_wall_time, step))
    return result | attempt(functools.partial(time_in_graph, step))


def time_in_graph(step: Step) -> dict[str, Any]:
    graph = torch.cuda.CUDAGraph()
    # A failed capture would otherwise leave its own stream current.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        step()
    return {"graph_us": _median_with_cold_cache(functools.partial(_device_time, graph.replay))}


def _median_with_cold_cache(time_once: Callable[[], float]) -> float:
    # Reading evicts as well as writing does, and leaves no dirty lines for the step to pay for.
    flush = torch.zeros(FLUSH_BYTES // 4, device="cuda")
    times = []
    for _ in range(REPEATS + 2):
        flush.sum()
        times.append(time_once())
    return statistics.median(times[2:])


def _wall_time(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def _device_time(replay: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
