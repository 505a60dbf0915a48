"""`forerun bench`"""

import json
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml
from typer import Option

from forerun.cli.lineup import PLAIN, configs_to_compare, engine_options
from forerun.cli.measure import measure
from forerun.cli.options import (
    Device,
    Dtype,
    Imports,
    MaxTokens,
    Model,
    PromptFile,
    Revision,
    Temperature,
    TopP,
    import_modules,
    load_model,
    require_utf8,
)
from forerun.cli.prompts import Prompt, read_prompts, take_per_category
from forerun.cli.report import print_table, save_plot
from forerun.cli.terminal import printable, progress_bars
from forerun.config import DecodingConfig, SamplingParams, load_decoding_config
from forerun.distill.prompts import which_fit
from forerun.engine import LLM

REPORT_START = b'{\n  "setting":'
BUILT_IN_PROMPTS = [
    Prompt("A train covers 180 km in 2.5 hours. How far does it go in 4? Show each step.", "math"),
    Prompt("Pens cost $3 and books $11. What do 7 pens and 4 books cost? Show each step.", "math"),
    Prompt("Write a Python function that merges two sorted lists.", "code"),
    Prompt("Write a Python class for a bank account with deposits and withdrawals.", "code"),
    Prompt("Why do we have seasons?", "chat"),
    Prompt("Suggest a plan for a rainy weekend with two children.", "chat"),
]


def bench(
    model: Model,
    drafter: Annotated[
        list[str] | None, Option(help="A drafter to try, as a chain and as a tree. Repeatable.")
    ] = None,
    config: Annotated[
        list[Path] | None, Option(help="Try this config, in place of the usual ones. Repeatable.")
    ] = None,
    imports: Imports = None,
    prompts: PromptFile = None,
    every: Annotated[int, Option(min=1, help="Take every Nth prompt.")] = 1,
    per_category: Annotated[
        int | None, Option(min=1, help="Take this many prompts of each category, evenly spaced.")
    ] = None,
    max_tokens: MaxTokens = 128,
    batch_size: Annotated[int, Option(min=1, help="Prompts that run at once.")] = 1,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    json_path: Annotated[Path | None, Option("--json", help="Write the figures here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the figures here: .png, .svg or .pdf.")] = None,
    revision: Revision = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Run plain decoding and each worker side by side, and print the best config."""
    _check_outputs(json_path, plot, [path for path in (prompts, *(config or [])) if path])
    require_utf8(*drafter or [])
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p)
    questions = (read_prompts(prompts) if prompts else BUILT_IN_PROMPTS)[::every]
    if per_category is not None:
        questions = take_per_category(questions, per_category)
    import_modules(imports)
    given = [(printable(path.stem), load_decoding_config(path)) for path in config or []]
    target, tokenizer = load_model(model, dtype, device, revision)

    configs = configs_to_compare(target, drafter or [], given)
    options = engine_options(target, tokenizer, questions, max_tokens, batch_size)
    engines = {name: LLM(target, one, **options) for name, one in configs.items()}
    plain = engines[PLAIN]
    fitting = which_fit(plain, [one.question for one in questions], plain.max_seq_len - 1)
    questions = list(compress(questions, fitting))
    if len(questions) < batch_size:
        questions = (questions * batch_size)[:batch_size]
    with progress_bars() as bars:
        task = bars.add_task("Decoding", total=len(configs) * len(questions), remark="")
        rows = measure(engines, questions, params, batch_size, lambda n: bars.advance(task, n))

    for row in rows:
        used = configs[row["name"]]
        row["config"] = used and _changed_options(used)
    hardware = f"{torch.get_num_threads()} CPU threads"
    if target.device.type == "cuda":
        hardware = torch.cuda.get_device_name(target.device)
    name = f"{model}@{revision}" if revision else model
    setting = printable(
        f"{name}, {str(target.dtype).removeprefix('torch.')}, {hardware}, batch {batch_size}, "
        f"temperature {temperature:g}"
    )
    print(setting)
    print_table(rows, len(questions))
    best = max(rows, key=lambda row: row["tokens_per_second"])
    if best["config"] is None:
        print("\n# Plain decoding is the fastest here.")
    else:
        print(f"\n# The fastest; save it for --config.\n{yaml.safe_dump(best['config'])}", end="")
    if json_path is not None:
        report = {"setting": setting, "max_tokens": max_tokens, "top_p": top_p, "results": rows}
        json_path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8", newline="\n")
    if plot is not None:
        save_plot(rows, setting, plot)


def _check_outputs(json_path: Path | None, plot: Path | None, inputs: list[Path]) -> None:
    outputs = [path for path in (json_path, plot) if path is not None]
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"can't write {path}: it is a folder, or its folder doesn't exist")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"can't write {path}: it is one of the inputs")
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError("--json and --plot name the same file")
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"can't write {plot}: a plot is .png, .svg or .pdf")
    # The model and the drafters have JSON files too, wherever those are kept.
    if json_path is not None and json_path.is_file():
        with json_path.open("rb") as file:
            if file.read(len(REPORT_START)) not in (b"", REPORT_START):
                raise ValueError(f"can't write {json_path}: it exists, and isn't an earlier report")


def _changed_options(config: DecodingConfig) -> dict[str, Any]:
    return config.model_dump(include={"decoding_type"}) | config.model_dump(exclude_defaults=True)
