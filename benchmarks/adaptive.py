"""Decode throughput under the draft scheduler, beside fixed settings and plain decoding."""

import operator
import random
import time
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks import demo_model
from benchmarks.demo_model import DSPARK, FIXED, MAX_SEQ_LEN, MTP, tree
from forerun import (
    LLM,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from forerun.checkpoints.drafter import load_drafter
from forerun.engine import Generation
from forerun.host import SpecMetadata
from forerun.models.fusion import refresh

# Batch size: (timed batches of prompts, tokens per request).
LOADS = {1: (16, 48), 4: (6, 48), 16: (2, 64), 64: (1, 64)}
WARM_UP_TOKENS = 16
SLICE_TOKENS = 8
# Easy requests run well ahead of the batch's mean.
REFERENCE_TOKENS = 256
# More than rounding ever moves a logit.
STEERING_BIAS = 2.0


def _chains(*lengths: int) -> list[dict[str, Any]]:
    return [{"max_draft_len": length} for length in lengths]


# The scheduler gets the last, largest, setting of each as its limit.
WORKERS = {
    "Eagle": (MTPDecodingConfig, MTP, _chains(1, 2, 4)),
    "vanilla": (MTPDecodingConfig, MTP | {"use_mtp_vanilla": True}, _chains(1, 2, 3)),
    "tree": (MTPDecodingConfig, MTP, [tree(3, 2, 2), tree(7, 4, 4), tree(15, 4, 6)]),
    "DSpark": (DSparkDecodingConfig, DSPARK, _chains(1, 3, 7)),
    "n-gram": (NGramDecodingConfig, {}, _chains(1, 3, 7)),
}


def engines_for(worker: str, plain: LLM, batch: int) -> dict[str, LLM]:
    config_type, shared, settings = WORKERS[worker]
    options: dict[str, Any] = {"max_batch_size": batch, "max_seq_len": MAX_SEQ_LEN}
    options["prefill_chunk_size"] = batch * MAX_SEQ_LEN
    engines = {"plain": LLM(plain.target, **options)}
    for setting in settings:
        size = setting.get("max_total_draft_tokens", setting["max_draft_len"])
        config = config_type(**shared, **setting, **FIXED)
        engines[f"fixed {size}"] = LLM(plain.target, config, **options)
    engines["adaptive"] = LLM(plain.target, config_type(**shared, **settings[-1]), **options)
    if shared:
        options["draft_model"] = _randomised(
            load_drafter(shared["speculative_model"], plain.target)
        )
        smallest = config_type(**shared, **settings[0], **FIXED)
        engines["random fixed"] = LLM(plain.target, smallest, **options)
        engines["random adaptive"] = LLM(
            plain.target, config_type(**shared, **settings[-1]), **options
        )
    return engines


def _randomised(drafter: torch.nn.Module) -> torch.nn.Module:
    torch.manual_seed(0)
    for weight in drafter.parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.02)
    refresh(drafter.modules())
    return drafter


def steer(llm: LLM, texts: Tensor) -> None:
    """Has the request in each slot write that row of `texts` [batch, positions].

    In bfloat16, engines diverge at near-ties, and one would then get an easier text than another.
    """
    target_pass = llm.core.runner.target_pass

    def steered(step: SpecMetadata) -> tuple[Any, ...]:
        arguments = target_pass(step)
        logits, rows = arguments[1], step.logit_rows
        wanted = texts[step.slots[step.layout.requests[rows]], step.position_ids[rows] + 1, None]
        logits.scatter_add_(1, wanted, (STEERING_BIAS * (wanted > 0)).to(logits.dtype))
        return arguments

    llm.core.runner.target_pass = steered


def take_turns(
    engines: dict[str, LLM], results: dict[str, list[Generation]], untimed: int, timed: int
) -> dict[str, tuple[int, float]]:
    """Each engine's tokens and seconds, while its requests write `timed` tokens each on average."""
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for goal in range(untimed, untimed + timed + 1, SLICE_TOKENS):
        for name, llm in engines.items():
            before = written = sum(len(result.token_ids) for result in results[name])
            start = time.perf_counter()
            while written < goal * len(results[name]):
                llm.step()
                written = sum(len(result.token_ids) for result in results[name])
            if goal > untimed:
                seconds[name] += time.perf_counter() - start
                tokens[name] += written - before
    return {name: (tokens[name], seconds[name]) for name in engines}


def throughputs(engines: dict[str, LLM], answers: list[Generation], batch: int) -> dict[str, float]:
    """Tokens per second at a constant batch size. The engines take turns every few tokens."""
    texts = torch.zeros(batch, MAX_SEQ_LEN + 1, dtype=torch.long)
    for llm in engines.values():
        steer(llm, texts)
    rounds, tokens_each = LOADS[batch]
    params = SamplingParams(temperature=0, ignore_eos=True)
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for number in range(rounds):
        chosen = [answers[(number * batch + index) % len(answers)] for index in range(batch)]
        for row, answer in zip(texts.zero_(), chosen, strict=True):
            text = answer.prompt_token_ids + answer.token_ids
            row[: len(text)] = torch.tensor(text)
        results = {
            name: [llm.submit(answer.prompt_token_ids, params) for answer in chosen]
            for name, llm in engines.items()
        }
        # Prefill isn't timed, and nor are the steps that first meet each shape.
        untimed = WARM_UP_TOKENS if number == 0 else 1
        for name, (written, spent) in take_turns(engines, results, untimed, tokens_each).items():
            tokens[name] += written
            seconds[name] += spent
        for name, llm in engines.items():
            for result, answer in zip(results[name], chosen, strict=True):
                llm.abort(result)
                if any(map(operator.ne, result.token_ids, answer.token_ids)):
                    raise RuntimeError(f"{name} left the text that every engine should write")
    return {name: tokens[name] / seconds[name] for name in engines}


def shares_of_best(rates: dict[str, float]) -> tuple[float, float | None]:
    """Adaptive throughput over the best fixed setting's: for the real and the random drafter."""
    best = max(rate for name, rate in rates.items() if name == "plain" or name.startswith("fixed"))
    if "random adaptive" not in rates:
        return rates["adaptive"] / best, None
    best_random = max(rates["plain"], rates["random fixed"])
    return rates["adaptive"] / best, rates["random adaptive"] / best_random


def plot(results: dict[str, dict[int, dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(2.6 * len(results), 3.6), layout="constrained")
    styles = {"adaptive": "C3o-", "random adaptive": "C3x:", "random fixed": "C7x:"}
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (worker, by_batch) in zip(panels, results.items(), strict=True):
        batches = [str(batch) for batch in by_batch]
        names = [name for name in next(iter(by_batch.values())) if name != "plain"]
        for index, name in enumerate(names):
            gains = [rates[name] / rates["plain"] for rates in by_batch.values()]
            axes.plot(batches, gains, styles.get(name, f"C{index}.--"), label=name)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=worker, xlabel="batch size")
        axes.legend(fontsize=7)
    panels[0].set_ylabel("throughput / plain decoding's")
    return figure


def main() -> None:
    parser = demo_model.parser("adaptive", __doc__)
    parser.add_argument("--workers", nargs="+", choices=WORKERS, default=list(WORKERS))
    parser.add_argument("--batches", nargs="+", type=int, choices=LOADS, default=list(LOADS))
    arguments = parser.parse_args()
    plain, prompts = demo_model.load(arguments.prompts)
    encoded = [plain.encode_question(prompt.text) for prompt in prompts]
    random.Random(0).shuffle(encoded)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=REFERENCE_TOKENS)
    answers = plain.generate(encoded, params)
    results: dict[str, dict[int, dict[str, float]]] = {}
    for worker in arguments.workers:
        for batch in arguments.batches:
            rates = throughputs(engines_for(worker, plain, batch), answers, batch)
            results.setdefault(worker, {})[batch] = rates
            shown = {name: round(rate) for name, rate in rates.items()}
            print(worker, batch, shown, shares_of_best(rates), flush=True)
            demo_model.save("adaptive", results)
    plot(results).savefig(demo_model.ROOT / "results" / "adaptive.png", dpi=100)


if __name__ == "__main__":
    main()
