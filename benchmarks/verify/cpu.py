"""The PyTorch back end beside transformers' logits processors and speculative sampling."""

import dataclasses
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.utils import _speculative_sampling

from benchmarks.verify.cases import Case, Inputs, grid, make_inputs
from benchmarks.verify.contenders import OURS, Step, forerun

SECONDS_PER_CASE = 0.6
MIN_ROUNDS = 3


def cases() -> list[Case]:
    everything = grid(batches=(1, 32), shapes=("chain-3",), acceptances=(0.8,))
    return [case for case in everything if case.method != "block"]


def measure(case: Case) -> dict[str, Any]:
    """Takes turns on one thread and counts that thread's CPU time, so that load hits both alike."""
    inputs = make_inputs(case, "cpu")
    steps = {OURS: forerun(inputs), "transformers": transformers(inputs)}
    times: dict[str, list[float]] = {name: [] for name in steps}
    while len(times[OURS]) < MIN_ROUNDS or sum(map(sum, times.values())) < SECONDS_PER_CASE:
        for name, step in steps.items():
            start = time.thread_time()
            step()
            times[name].append(time.thread_time() - start)
    results = {name: {"cpu_us": statistics.median(own) * 1e6} for name, own in times.items()}
    return {**dataclasses.asdict(case), "results": results}


def transformers(inputs: Inputs) -> Step:
    """One request at a time, as its assisted generation runs, but with a request's rows together.

    Its drafter hands over processed scores, so making those is not timed.
    """
    params, drafts = inputs.case.params, inputs.drafts.long()
    if params.temperature == 0:
        return lambda: (inputs.logits.float().argmax(2)[:, :-1] == drafts).cumprod(1).sum(1)
    process = LogitsProcessorList([TemperatureLogitsWarper(params.temperature)])
    if params.top_k:
        process.append(TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        process.append(TopPLogitsWarper(params.top_p))

    def scores(logits: Tensor) -> Tensor:
        return process(torch.LongTensor(), logits.float())[None]

    if inputs.draft_logits is None:
        one_hot = torch.full(inputs.logits[:, 1:].shape, -torch.inf).scatter_(
            2, drafts[..., None], 0
        )
        draft_scores = list(one_hot.split(1))
    else:
        draft_scores = [scores(logits) for logits in inputs.draft_logits]

    def step() -> Tensor:
        requests = zip(drafts.split(1), draft_scores, inputs.logits, strict=True)
        results = [_speculative_sampling(x, q, x.shape[1], scores(p)) for x, q, p in requests]
        return torch.stack([accepted for _, accepted in results])

    return step
