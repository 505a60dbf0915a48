"""Timing steps, passes and memory. On a CPU all the same code runs, but its times mean nothing."""

import gc
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel

from benchmarks import transformers_peer
from benchmarks.step.cases import TOKENS_PER_STEP, WORKERS, Case, Size
from benchmarks.step.models import random_drafter, random_prompts
from benchmarks.step.passes import record_passes
from benchmarks.verify.timing import time_in_graph
from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.engine import Generation, GenerationStats
from forerun.testing.probes import capture_on_cpu

PREFILL_CHUNK = 8192
# More than a request's drafts and a drafter's own cells take.
SPARE_CELLS = 128


def read_bandwidth(size: Size, device: str) -> float:
    """Bytes per second: the better of a sum and a matrix-vector product, which both only read."""
    matrix = torch.randn(size.probe_bytes // 2, dtype=torch.bfloat16, device=device).view(-1, 4096)
    reads = [matrix.view(torch.float32).sum, partial(torch.mm, matrix[:1], matrix.T)]
    return matrix.nbytes / min(_graph_seconds(read, device) for read in reads)


def time_steps(target: Target, case: Case, size: Size) -> dict[str, Any]:
    """The wall time of `LLM.step`, host included: the median round's mean."""
    llm, results = _decoding(target, case, size, graphs=True)

    def run_round() -> None:
        for _ in range(size.steps):
            llm.step()

    run_round()  # compiles and captures
    before, first_context = _total(results), _mean_context(results)
    seconds = median(_wall_seconds(run_round) for _ in range(size.rounds)) / size.steps
    after, last_context = _total(results), _mean_context(results)
    steps = after.steps - before.steps
    if after.preemptions or steps != case.batch * size.rounds * size.steps:
        raise RuntimeError(f"the batch didn't stay full: {[one.error for one in results]}")
    tokens_per_step = (after.tokens - before.tokens) / steps
    return {
        "step_ms": seconds * 1e3,
        "tokens_per_step": tokens_per_step,
        "drafts_per_step": (after.drafted - before.drafted) / steps,
        "mean_context": (first_context + last_context) / 2,
        "tokens_per_second": case.batch * tokens_per_step / seconds,
    }


@torch.no_grad()
def time_passes(target: Target, case: Case, size: Size) -> dict[str, Any]:
    """One step's passes, captured as a graph with nothing between them."""
    llm, _ = _decoding(target, case, size, graphs=False)
    llm.step()
    passes = record_passes(llm)

    @torch.inference_mode()  # as a CPU recorded them
    def repeat_all() -> None:
        for one in passes:
            one.repeat()

    seconds = _graph_seconds(repeat_all, target.device.type)
    return {
        "passes": Counter(one.name for one in passes),
        "weight_bytes": sum(one.weight_bytes for one in passes),
        "passes_ms": seconds * 1e3,
    }


def time_transformers(model: PreTrainedModel, case: Case, size: Size) -> dict[str, Any]:
    """A long answer's time less a short one's, which leaves out the prefill."""
    device, steps = model.device.type, size.rounds * size.steps
    # A rehearsal traces the model, but builds no C++.
    compilation = CompileConfig() if device == "cuda" else CompileConfig(backend="eager", mode=None)
    decode = transformers_peer.static(model, case.context + size.steps + steps, compilation)
    (prompt,) = random_prompts(case.batch, case.context)
    short, long = (
        min(_wall_seconds(partial(decode, prompt, count)) for _ in range(size.rounds))
        for count in (size.steps, size.steps + steps)
    )
    return {"step_ms": (long - short) / steps * 1e3, "tokens_per_second": steps / (long - short)}


def _decoding(target: Target, case: Case, size: Size, graphs: bool) -> tuple[LLM, list[Generation]]:
    """A new engine, all of whose requests are past their prefill."""
    gc.collect()  # the last engine's cache and graphs
    torch.cuda.empty_cache()
    config, is_cuda = WORKERS[case.worker], target.device.type == "cuda"
    # The first request decodes while the others prefill.
    most_steps = case.batch * case.context // PREFILL_CHUNK + (size.rounds + 2) * size.steps
    max_seq_len = case.context + int((TOKENS_PER_STEP + 0.5) * most_steps) + SPARE_CELLS
    llm = LLM(
        target,
        config,
        draft_model=random_drafter(config, target, size),
        max_batch_size=case.batch,
        max_seq_len=max_seq_len,
        kv_cache_tokens=case.batch * max_seq_len,
        prefill_chunk_size=PREFILL_CHUNK,
        cuda_graphs=graphs and is_cuda,
        forced_acceptance=None if config is None else TOKENS_PER_STEP - 1,
    )
    if graphs and not is_cuda:
        llm.core.runner.use_graphs(capture_on_cpu)
    results = [
        llm.submit(prompt, SamplingParams(temperature=0, ignore_eos=True, seed=seed))
        for seed, prompt in enumerate(random_prompts(case.batch, case.context))
    ]
    while not all(result.token_ids or result.finish_reason for result in results):
        llm.step()
    return llm, results


def _total(results: list[Generation]) -> GenerationStats:
    return GenerationStats.total(result.stats for result in results)


def _mean_context(results: list[Generation]) -> float:
    return fmean(len(result.prompt_token_ids) + len(result.token_ids) for result in results)


def _graph_seconds(call: Callable[[], Any], device: str) -> float:
    call()  # nothing may compile during a capture
    if device == "cuda":
        return time_in_graph(call)["graph_us"] / 1e6
    return _wall_seconds(capture_on_cpu(call)[1])


def _wall_seconds(call: Callable[[], object]) -> float:
    """Both engines wait for their own tokens. Synchronising too would stall the step in flight."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
