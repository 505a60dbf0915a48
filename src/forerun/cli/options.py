"""Options that several commands share, and the files that they name."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from typer import Argument, Option

from forerun.checkpoints.target import Target
from forerun.engine.llm import load_tokenizer

Model = Annotated[str, Argument(help="A hub id or a folder.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16 or float32.")]
Device = Annotated[str | None, Option(help="By default, a GPU if there is one.")]
MaxTokens = Annotated[int, Option(min=1, help="The most new tokens per answer.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopP = Annotated[float, Option(help="Keep the likeliest tokens up to this mass.")]
PromptFile = Annotated[
    Path | None,
    Option(help='Text with a prompt per line, or .jsonl or .json with {"prompt": ...} objects.'),
]


class Prompt(NamedTuple):
    text: str
    category: str = "all"


def load_model(model: str, dtype: str, device: str | None) -> tuple[Target, Any]:
    """The target and its tokenizer."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"can't use the device {device!r}: {error}") from None
    target = Target(model, dtype, device)
    if (tokenizer := load_tokenizer(model)) is None:
        raise ValueError(f"{model} has no tokenizer")
    return target, tokenizer


def read_prompts(path: Path) -> list[Prompt]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8: save it as that") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    match path.suffix.lower():
        case ".json":
            entries = _parse(text, str(path))
            entries = entries if isinstance(entries, list) else [entries]
            prompts = [_prompt(one, f"{path}, entry {n}") for n, one in enumerate(entries, 1)]
        case ".jsonl" | ".ndjson":
            places = [(f"{path}, line {number}", line) for number, line in lines]
            prompts = [_prompt(_parse(line, place), place) for place, line in places]
        case ".txt" | "":
            prompts = [Prompt(line.strip()) for _, line in lines]
        case _:
            raise ValueError(f"{path}: prompts must be in a .txt, .jsonl or .json file")
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def progress_bars() -> Progress:
    """Bars on standard error, each with a `remark` field."""
    remark = TextColumn("{task.fields[remark]}", markup=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), remark)
    return Progress(*columns, console=Console(stderr=True), speed_estimate_period=900)


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None


def _prompt(entry: Any, place: str) -> Prompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    text = fields.get("prompt")
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'{place} has no "prompt" text')
    return Prompt(text, str(fields.get("category") or "all"))
