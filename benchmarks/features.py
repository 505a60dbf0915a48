"""What trees, long prompts, options, threads and a hybrid's prefill cost on a CPU, in bfloat16.

Decoding is greedy, at batch 1 and with default configs, unless a case says otherwise.
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.demo_model import DSPARK, FIXED, MODEL, MTP, ROOT
from forerun import (
    LLM,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from forerun.cli.bench import BUILT_IN_PROMPTS
from forerun.cli.options import load_model
from forerun.distill.prompts import encode

WORKERS = {
    "plain": None,
    "n-gram chain": NGramDecodingConfig(),
    "MTP chain": MTPDecodingConfig(max_draft_len=3, **MTP),
    "MTP tree": MTPDecodingConfig(use_dynamic_tree=True, **MTP),
    "DSpark tree": DSparkDecodingConfig(use_dynamic_tree=True, **DSPARK),
}
PERSON = {name: {"type": "string"} for name in ("name", "city", "job", "hobby")}
SCHEMA = {"type": "object", "properties": PERSON, "required": list(PERSON)}
OPTIONS: dict[str, dict[str, Any]] = {
    "no option": {},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2},
    "logprobs=5": {"logprobs": 5},
    "json_schema": {"json_schema": {"type": "array", "items": SCHEMA, "minItems": 4}},
}
LONG_PROMPT, HYBRID_PROMPT, THREADS, TOKENS = 8000, 2000, 16, 48


def engine(loaded: Any, worker: str, max_batch_size: int = 1, **changes: Any) -> LLM:
    (target, tokenizer), config = loaded, WORKERS[worker]
    options = {"max_batch_size": max_batch_size, "prefix_caching": False}
    return LLM(target, config and config.model_copy(update=changes), tokenizer=tokenizer, **options)


def timed(llm: LLM, prompt: list[int], **options: Any) -> tuple[float, float, int]:
    """The seconds to the first token, and then the seconds and the tokens of the rest."""
    params = SamplingParams(**{"temperature": 0, "max_tokens": TOKENS} | options)
    start, result = time.perf_counter(), llm.submit(prompt, params)
    while not result.token_ids and result.finish_reason is None:
        llm.step()
    first = time.perf_counter()
    while result.finish_reason is None:
        llm.step()
    if result.error:
        raise ValueError(result.error)
    return first - start, time.perf_counter() - first, len(result.token_ids) - 1


def tree_step(loaded: Any) -> Iterator[str]:
    engines = {worker: engine(loaded, worker) for worker in ("plain", "MTP tree", "DSpark tree")}
    engines |= {f"{name}, fixed": engine(loaded, name, **FIXED) for name in list(engines)[1:]}
    seconds, steps = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for prompt, (name, llm) in product(BUILT_IN_PROMPTS, engines.items()):
        updates: list[Any] = []
        with llm.watch(updates.append):
            seconds[name] += timed(llm, encode(llm, prompt.text))[1]
        steps[name] += len(updates) - 1
    for name in engines:
        ms, plain_ms = (1e3 * seconds[each] / steps[each] for each in (name, "plain"))
        yield f"{name}: {ms:.1f} ms, or {ms / plain_ms:.2f} plain steps"


def long_prompt(loaded: Any) -> Iterator[str]:
    text = (ROOT / "LICENSE").read_text(encoding="utf-8")
    prompt = list(islice(cycle(loaded[1].encode(text, verbose=False)), LONG_PROMPT))
    for worker in WORKERS:
        prefill, seconds, tokens = timed(engine(loaded, worker), prompt, ignore_eos=True)
        yield f"{worker}: first token after {prefill:.1f} s, then {tokens / seconds:.1f} tokens/s"


def sampling_options(loaded: Any) -> Iterator[str]:
    engines = {worker: engine(loaded, worker) for worker in ("plain", "MTP tree")}
    prompts = [encode(engines["plain"], prompt.text) for prompt in BUILT_IN_PROMPTS[:4]]
    for name, options in OPTIONS.items():
        for worker, llm in engines.items():
            timed(llm, prompts[0], **options, max_tokens=4)
            runs = [timed(llm, prompt, **options) for prompt in prompts]
            _, seconds, tokens = map(sum, zip(*runs, strict=True))
            yield f"{name}, {worker}: {tokens / seconds:.0f} tokens/s"


def threads(loaded: Any) -> Iterator[str]:
    llm = engine(loaded, "MTP tree", THREADS)
    prompts = [encode(llm, prompt.text) for prompt in islice(cycle(BUILT_IN_PROMPTS), THREADS)]
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    llm.generate(prompts, params)
    with ThreadPoolExecutor(THREADS) as pool:
        ways = {
            "one call": lambda: llm.generate(prompts, params),
            "a thread each": lambda: list(pool.map(llm.generate, prompts, [params] * THREADS)),
        }
        for name, run in ways.items():
            start = time.perf_counter()
            run()
            rate = THREADS * TOKENS / (time.perf_counter() - start)
            yield f"{THREADS} requests, {name}: {rate:.0f} tokens/s"


def hybrid_prefill(loaded: Any) -> Iterator[str]:
    """Random weights: four layers of Qwen3.5-0.8B's shape, and a small vocabulary."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=1024, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt, llm = torch.randint(1024, (1, HYBRID_PROMPT)), LLM(model, max_batch_size=1)
    ways = {
        "Forerun": lambda: timed(llm, prompt[0].tolist(), max_tokens=1),
        "transformers": torch.no_grad()(lambda: model(prompt, logits_to_keep=1)),
    }
    for name, run in ways.items():
        run()
        start = time.perf_counter()
        run()
        yield f"{name}: {time.perf_counter() - start:.2f} s"


if __name__ == "__main__":
    cases = {
        case.__name__: case
        for case in (tree_step, long_prompt, sampling_options, threads, hybrid_prefill)
    }
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    chosen, demo_model = parser.parse_args().cases, load_model(MODEL, "bfloat16", "cpu")
    for case_name in chosen:
        for line in cases[case_name](demo_model):
            print(line, flush=True)
