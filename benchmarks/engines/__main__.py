"""Forerun beside transformers and llama.cpp on the CPU: bfloat16, batch 1, greedy, with prefill.

It needs the `peers` extra. Build llama-cpp-python on the machine that runs it, as a generic binary
leaves out the CPU's bfloat16 instructions. Every engine gets as many threads as PyTorch has.
"""

import argparse
from functools import partial
from pathlib import Path

import llama_cpp
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from benchmarks import demo_model
from benchmarks.demo_model import DSPARK, FIXED, MODEL, MTP, ROOT
from benchmarks.engines import peers, report
from benchmarks.engines.agreement import check_greedy
from benchmarks.engines.gguf_file import write_gguf
from benchmarks.engines.timing import take_turns, top_p_cost
from benchmarks.machine import describe_machine
from forerun import LLM, SamplingParams
from forerun.cli.lineup import PLAIN, configs_to_compare, engine_options
from forerun.cli.options import load_model
from forerun.cli.prompts import read_prompts
from forerun.distill.prompts import encode

CHECKED_PROMPTS, CHECKED_TOKENS = 3, 32
TOP_P_PROMPTS = 8


def parse_arguments() -> argparse.Namespace:
    parser = demo_model.parser("engines", __doc__)
    parser.add_argument("--model", default=MODEL, help="A Llama model's hub id or folder.")
    parser.add_argument(
        "--drafter", nargs="+", action="extend", help="By default, the demo model's examples."
    )
    parser.add_argument("--every", type=int, default=1, help="Take every Nth prompt.")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument(
        "--no-compile", action="store_true", help="Leave out transformers' compiled mode."
    )
    parser.add_argument("--no-transformers", action="store_true", help="It takes half the time.")
    arguments = parser.parse_args()
    if arguments.every < 1 or arguments.max_tokens < 2:
        parser.error("--every must be at least 1, and --max-tokens at least 2")
    if arguments.drafter is None:
        examples = [MTP["speculative_model"], DSPARK["speculative_model"]]
        arguments.drafter = examples if arguments.model == MODEL else []
    return arguments


def decode_with(llm: LLM, prompt: list[int], max_tokens: int) -> list[int]:
    return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=max_tokens))[0].token_ids


def spread(prompts: list[list[int]], count: int) -> list[list[int]]:
    """At most `count`, from all parts of the list, as it may be sorted by category."""
    return prompts[:: -(-len(prompts) // count)]


def time_modes(
    engines: dict[str, peers.Modes],
    reference: PreTrainedModel,
    prompts: list[list[int]],
    max_tokens: int,
) -> list[report.Row]:
    """Times every setting on every prompt, and gives each mode the figure of its fastest."""
    contenders = {
        (engine, mode, setting): decode
        for engine, modes in engines.items()
        for mode, settings in modes.items()
        for setting, decode in settings.items()
    }
    # This is the warm-up too.
    checked = spread(prompts, CHECKED_PROMPTS)
    for key, run in take_turns(contenders, checked, min(max_tokens, CHECKED_TOKENS)).items():
        for prompt, opening in zip(checked, run.outputs, strict=True):
            check_greedy(", ".join(key), reference, prompt, opening)

    print(f"Timing {len(contenders)} contenders on {len(prompts)} prompts", flush=True)
    runs, rows = take_turns(contenders, prompts, max_tokens), []
    for engine, modes in engines.items():
        for mode, settings in modes.items():
            rates = {name: runs[engine, mode, name].tokens_per_second for name in settings}
            best = max(rates, key=rates.__getitem__)
            tokens = sum(map(len, runs[engine, mode, best].outputs))
            names = {"engine": engine, "mode": mode, "setting": best}
            rows.append(names | {"tokens_per_second": rates[best], "tokens": tokens, "all": rates})
    return rows


def main() -> None:
    arguments = parse_arguments()
    disable_progress_bar()
    max_tokens, model_name = arguments.max_tokens, Path(arguments.model).name
    questions = read_prompts(arguments.prompts)[:: arguments.every]
    target, tokenizer = load_model(arguments.model, "bfloat16", "cpu")
    configs = configs_to_compare(target, arguments.drafter)
    if tree := configs.get("MTP tree"):
        configs["MTP tree, 12 deep"] = tree.model_copy(update={"max_draft_len": 12})
    options = engine_options(target, tokenizer, questions, max_tokens, batch_size=1)
    ours = {name: LLM(target, config, **options) for name, config in configs.items()}
    prompts = [encode(ours[PLAIN], one.question) for one in questions]

    reference = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    gguf = ROOT / ".peers" / f"{model_name}-bf16.gguf"
    write_gguf(reference, gguf)
    cells = max(map(len, prompts)) + max_tokens
    engines = {
        report.LLAMA_CPP: peers.llama_cpp_modes(gguf, cells, target.eos_token_ids),
        report.TRANSFORMERS: peers.transformers_modes(reference, cells, not arguments.no_compile),
        report.OURS: {name: {"": partial(decode_with, llm)} for name, llm in ours.items()},
    }
    if arguments.no_transformers:
        del engines[report.TRANSFORMERS]
    rows = time_modes(engines, reference, prompts, max_tokens)
    top_p = {}
    for name in (PLAIN, report.best_worker(rows)["mode"]):
        config = configs[name]
        make_engine = partial(LLM, target, config and config.model_copy(update=FIXED), **options)
        top_p[name] = top_p_cost(make_engine, spread(prompts, TOP_P_PROMPTS), max_tokens)

    results = {
        "setting": f"{model_name}, bfloat16, batch 1, greedy",
        "machine": f"{describe_machine()}, llama-cpp-python {llama_cpp.__version__}",
        "llama_cpp_build": llama_cpp.llama_print_system_info().decode(),
        "prompts": len(prompts),
        "max_tokens": max_tokens,
        "rows": rows,
        "ratios": report.ratios(rows),
        "top_p": top_p,
    }
    demo_model.save(f"engines-{model_name}", results)
    report.print_tables(results)
    report.chart(results).savefig(ROOT / "results" / f"engines-{model_name}.png", dpi=130)


if __name__ == "__main__":
    main()
