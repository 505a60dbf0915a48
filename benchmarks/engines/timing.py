"""Timing decoders in turns, so that a drift in the machine's speed touches all alike."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from benchmarks.transformers_peer import Decoder
from forerun import LLM, SamplingParams
from forerun.engine import GenerationStats

SAMPLINGS = {"greedy": {"temperature": 0}, "top-p": {"temperature": 0.7, "top_p": 0.9}}

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Run:
    outputs: list[list[int]] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return sum(map(len, self.outputs)) / self.seconds


def take_turns(
    decoders: Mapping[Key, Decoder], prompts: Sequence[list[int]], max_tokens: int
) -> dict[Key, Run]:
    runs = {key: Run() for key in decoders}
    for prompt in prompts:
        for key, decode in decoders.items():
            start = time.perf_counter()
            runs[key].outputs.append(decode(prompt, max_tokens))
            runs[key].seconds += time.perf_counter() - start
    return runs


def top_p_cost(
    make_engine: Callable[[], LLM], prompts: Sequence[list[int]], max_tokens: int
) -> dict[str, Any]:
    """A greedy engine and a sampling one alternate step by step, until either's answer ends."""
    engines = {name: make_engine() for name in SAMPLINGS}
    seconds = dict.fromkeys(engines, 0.0)
    stats = {name: GenerationStats() for name in engines}
    # The first prompt runs once more beforehand, as a warm-up.
    for seed, prompt in enumerate([prompts[0], *prompts]):
        results = {}
        for name, llm in engines.items():
            params = SamplingParams(**SAMPLINGS[name], seed=seed, max_tokens=max_tokens)
            results[name] = llm.submit(prompt, params)
            while not results[name].token_ids:
                llm.step()
        while not any(result.finish_reason for result in results.values()):
            for name, llm in engines.items():
                start = time.perf_counter()
                llm.step()
                seconds[name] += time.perf_counter() - start if seed else 0
        for name, llm in engines.items():
            llm.abort(results[name])
            if seed:
                stats[name].add(results[name].stats)
    step_ms = {name: 1e3 * seconds[name] / stats[name].steps for name in engines}
    return {
        "step_ms": step_ms,
        "drafts_per_step": {name: one.drafted / one.steps for name, one in stats.items()},
        "extra": step_ms["top-p"] / step_ms["greedy"] - 1,
    }
