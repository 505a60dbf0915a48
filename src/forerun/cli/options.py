"""Options that several commands share, and loading what they name."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from forerun.checkpoints.pretrained import load_tokenizer
from forerun.checkpoints.target import Target

Model = Annotated[str, Argument(help="A hub id or a folder.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16 or float32.")]
Device = Annotated[str | None, Option(help="By default, a GPU if there is one.")]
MaxTokens = Annotated[int, Option(min=1, help="The most new tokens per answer.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopP = Annotated[float, Option(help="Keep the likeliest tokens up to this mass.")]
PromptFile = Annotated[
    Path | None,
    Option(help="A prompt per line, or JSON as MT-Bench, OpenAI or ShareGPT write it. May be .gz."),
]
Imports = Annotated[
    list[str] | None,
    Option("--import", help="A module that registers a decoding_type for --config. Repeatable."),
]


def require_utf8(*values: object, name: str = "") -> None:
    """Python keeps other bytes as lone surrogates, which tokenizers and safetensors can't take."""
    for value in values:
        try:
            str(value).encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name or value} is not UTF-8") from None


def import_modules(names: list[str] | None) -> None:
    """Finds them among the installed packages, and then in the current folder."""
    for name in names or []:
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"--import takes a module's name, such as my_worker, not {name!r}")
        sys.path.append("")
        importlib.import_module(name)


def load_model(
    model: str, dtype: str, device: str | None, revision: str | None = None
) -> tuple[Target, Any]:
    """The target and its tokenizer."""
    require_utf8(model, revision, device)
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"can't use the device {device!r}: {error}") from None
    target = Target(model, dtype, device, revision=revision)
    if (tokenizer := load_tokenizer(target.source)) is None:
        raise ValueError(f"{model} has no tokenizer")
    return target, tokenizer
