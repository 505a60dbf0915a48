"""How each engine answers one prompt, with the time to its first token apart."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from benchmarks.engines.draft_model.llama_server import ask
from forerun import LLM, SamplingParams


class Question(NamedTuple):
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int


class Answer(NamedTuple):
    """`first_tokens` came with the prefill, and the rest took `decode_seconds`."""

    tokens: list[int]
    first_tokens: int
    prefill_seconds: float
    decode_seconds: float
    decode_steps: int


Contender = Callable[[Question], Answer]
"""It keeps nothing of the last prompt, and samples with no top-k, top-p or min-p."""


def in_forerun(llm: LLM, question: Question) -> Answer:
    prompt, max_tokens, temperature, seed = question
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
    start = time.perf_counter()
    result = llm.submit(prompt, params)
    while not result.token_ids and result.finish_reason is None:
        llm.step()
    first = time.perf_counter()
    while result.finish_reason is None:
        llm.step()
    end = time.perf_counter()
    return Answer(result.token_ids, 1, first - start, end - first, result.stats.steps)


def in_llama_cpp(address: str, question: Question) -> Answer:
    """By the server's own clock, which leaves HTTP out."""
    prompt, max_tokens, temperature, seed = question
    body: dict[str, Any] = {"prompt": prompt, "n_predict": max_tokens, "seed": seed}
    body |= {"temperature": temperature, "samplers": ["temperature"]}
    reply = ask(address, "completion", body | {"cache_prompt": False, "return_tokens": True})
    timings = reply["timings"]
    steps = len(reply["tokens"]) - 1 - timings.get("draft_n_accepted", 0)
    seconds = timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3
    return Answer(reply["tokens"], 1, *seconds, steps)


class _Clock:
    """A streamer that notes when each step's tokens came. Its first call has the prompt."""

    def __init__(self) -> None:
        self.calls: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.calls.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def in_transformers(model: PreTrainedModel, small: PreTrainedModel, question: Question) -> Answer:
    """Assisted generation, whose default is to stop drafting below a confidence of 0.4."""
    prompt, max_tokens, temperature, seed = question
    ids, clock = torch.tensor([prompt]), _Clock()
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    torch.manual_seed(seed)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=temperature > 0,
        assistant_model=small,
        streamer=clock,
        **sampling,
    )
    (start, _), (first, count), (end, _) = *clock.calls[:2], clock.calls[-1]
    tokens = output[0, len(prompt) :].tolist()
    return Answer(tokens, count, first - start, end - first, len(clock.calls) - 2)
