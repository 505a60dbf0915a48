"""What a draft model and n-gram trees cost where they can't gain: decode throughput by batch size.

At the default temperature, the text is random tokens, which no drafter predicts.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from benchmarks import demo_model
from benchmarks.adaptive import take_turns
from benchmarks.machine import describe_machine
from forerun import LLM, SamplingParams
from forerun.checkpoints.drafter import default_config, load_speculation
from forerun.checkpoints.target import Target
from forerun.cli.options import load_model
from forerun.cli.prompts import read_prompts
from forerun.config.ngram import DEFAULT_NGRAM_TREE

PROMPT_TOKENS, MAX_SEQ_LEN = 16, 384
# An idle draft model catches up once in 33 steps, so a shorter time would leave that out.
TIMED_TOKENS = 32
# The scheduler drafts at full depth until it has seen 16 requests' drafts.
WARM_UP_TOKENS = 24


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = demo_model.parser("floor", __doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default=demo_model.MODEL)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--temperature", type=float, default=100.0)
    return parser.parse_args(words)


def throughputs(
    target: Target,
    speculation: dict[str, tuple[Any, Any]],
    prompts: Sequence[list[int]],
    arguments: argparse.Namespace,
) -> Iterator[tuple[int, dict[str, float]]]:
    """Each batch size, with the tokens per second of each (config, draft model)."""
    sizes: dict[str, Any] = {"max_batch_size": max(arguments.batches), "max_seq_len": MAX_SEQ_LEN}
    sizes |= {"prefill_chunk_size": max(arguments.batches) * PROMPT_TOKENS, "prefix_caching": False}
    engines = {
        name: LLM(target, config, draft_model=drafter, **sizes)
        for name, (config, drafter) in speculation.items()
    }
    options: dict[str, Any] = {"temperature": arguments.temperature, "ignore_eos": True}
    for batch in arguments.batches:
        requests = [
            (prompt[:PROMPT_TOKENS], SamplingParams(seed=seed, max_tokens=MAX_SEQ_LEN, **options))
            for seed, prompt in enumerate(islice(cycle(prompts), batch))
        ]
        results = {name: [llm.submit(*one) for one in requests] for name, llm in engines.items()}
        timed = take_turns(engines, results, 2 + WARM_UP_TOKENS // batch, TIMED_TOKENS)
        for name, llm in engines.items():
            for result in results[name]:
                llm.abort(result)
        yield batch, {name: tokens / seconds for name, (tokens, seconds) in timed.items()}


def load(arguments: argparse.Namespace) -> tuple[Target, dict[str, Any], list[list[int]]]:
    target, tokenizer = load_model(arguments.model, "bfloat16", None)
    config = default_config(target, arguments.drafter)
    speculation = {
        "plain": (None, None),
        "draft model": (config, load_speculation(target, config)[1]),
        "n-gram tree": (DEFAULT_NGRAM_TREE, None),
    }
    return target, speculation, [tokenizer.encode(p.text) for p in read_prompts(arguments.prompts)]


def main() -> None:
    arguments, rows = parse_arguments(), {}
    for batch, rates in throughputs(*load(arguments), arguments):
        rows[batch] = rates
        print(batch, {name: f"{rate / rates['plain']:.2f}x" for name, rate in rates.items()})
        setting = {"model": arguments.model, "temperature": arguments.temperature}
        demo_model.save("floor", setting | {"machine": describe_machine(), "rates": rows})


if __name__ == "__main__":
    main()
