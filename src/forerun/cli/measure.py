"""Timing several ways of decoding side by side, and comparing what they wrote."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from forerun.cli.fit import warn_if_unfit
from forerun.cli.lineup import PLAIN
from forerun.cli.prompts import Prompt
from forerun.config import SamplingParams
from forerun.distill.prompts import encode
from forerun.engine import LLM, Generation, GenerationStats

WARM_UP_TOKENS = 24


@dataclass
class _Run:
    results: list[Generation] = field(default_factory=list)
    first_token_times: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """Each request's part of the time. Those that a step serves share it equally."""


def measure(
    engines: Mapping[str, LLM],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    batch_size: int,
    advance: Callable[[int], None],
) -> list[dict[str, Any]]:
    """One row of figures per engine. `PLAIN` must be among them.

    The engines take turns on each batch of prompts, so that a drift in speed touches all alike.
    """
    encoded = [encode(engines[PLAIN], prompt.question) for prompt in prompts]
    each_params = [params.model_copy(update={"seed": seed}) for seed in range(len(prompts))]
    runs = {name: _Run() for name in engines}
    warm_up = params.model_copy(update={"max_tokens": WARM_UP_TOKENS})
    warmed = {name: llm.generate(encoded[-batch_size:], warm_up) for name, llm in engines.items()}
    for first in range(0, len(prompts), batch_size):
        batch = slice(first, first + batch_size)
        for name, llm in engines.items():
            _time_batch(llm, encoded[batch], each_params[batch], runs[name])
            advance(len(encoded[batch]))

    rows = []
    for name, run in runs.items():
        # The scheduler gives up on a useless drafter within the warm-up.
        results = warmed[name] + run.results
        warn_if_unfit(engines[name], GenerationStats.total(each.stats for each in results))
        exact = engines[name].worker.config.method == "match" or params.temperature == 0
        divergences = _divergences(engines[PLAIN], runs[PLAIN], run) if exact else None
        rows.append({"name": name, **_figures(run, prompts), "divergences": divergences})
    return rows


def _time_batch(
    llm: LLM, prompts: list[list[int]], params: list[SamplingParams], run: _Run
) -> None:
    start = time.perf_counter()
    results = silent = [llm.submit(*request) for request in zip(prompts, params, strict=True)]
    seconds, now = [0.0] * len(results), 0.0
    while unfinished := [i for i, result in enumerate(results) if result.finish_reason is None]:
        llm.step()
        before, now = now, time.perf_counter() - start
        for index in unfinished:
            seconds[index] += (now - before) / len(unfinished)
        run.first_token_times += [now for result in silent if result.token_ids]
        silent = [result for result in silent if not result.token_ids]
    run.seconds += seconds
    run.results += results
    if errors := [result.error for result in results if result.error]:
        raise ValueError(errors[0])


def stats_by_category(
    prompts: Sequence[Prompt], results: Sequence[Generation]
) -> dict[str, GenerationStats]:
    by_category: dict[str, GenerationStats] = {}
    for prompt, result in zip(prompts, results, strict=True):
        by_category.setdefault(prompt.category, GenerationStats()).add(result.stats)
    return by_category


def _figures(run: _Run, prompts: Sequence[Prompt]) -> dict[str, Any]:
    by_category = stats_by_category(prompts, run.results)
    per_step = {category: stats.tokens_per_step for category, stats in by_category.items()}
    tokens: Counter[str] = Counter()
    seconds = dict.fromkeys(by_category, 0.0)
    for prompt, result, spent in zip(prompts, run.results, run.seconds, strict=True):
        tokens[prompt.category] += len(result.token_ids)
        seconds[prompt.category] += spent
    return {
        "tokens_per_second": tokens.total() / sum(run.seconds),
        "tokens_per_second_by_category": {name: tokens[name] / seconds[name] for name in seconds},
        "first_token_ms": 1000 * fmean(run.first_token_times),
        "tokens_per_step": fmean(per_step.values()),
        "tokens_per_step_by_category": per_step,
        "acceptance_by_position": GenerationStats.total(
            by_category.values()
        ).acceptance_by_position,
    }


def _divergences(plain: LLM, expected: _Run, run: _Run) -> list[dict[str, Any]]:
    """Where outputs first differ, with the gap between the two tokens' logits at that point."""
    divergences = []
    probe = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    for index, (theirs, ours) in enumerate(zip(expected.results, run.results, strict=True)):
        pairs = enumerate(zip(theirs.token_ids, ours.token_ids, strict=False))
        if divergence := next(((at, pair) for at, pair in pairs if pair[0] != pair[1]), None):
            position, tokens = divergence
            # Log-probabilities are of the raw logits, so a bias can force the token to report on.
            forcing = [probe.model_copy(update={"logit_bias": {token: 1e9}}) for token in tokens]
            prefix = theirs.prompt_token_ids + theirs.token_ids[:position]
            first, second = (
                (result.logprobs or [])[0].logprob
                for result in plain.generate([prefix] * 2, forcing)
            )
            divergences.append({"prompt": index, "token": position, "margin": abs(first - second)})
    return divergences
