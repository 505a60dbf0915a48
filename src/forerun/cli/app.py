"""The commands, and how their errors are shown."""

import sys

import torch
import typer
from jinja2 import TemplateError
from pydantic import ValidationError
from safetensors import SafetensorError

from forerun.cli.bench import bench
from forerun.cli.check import check
from forerun.cli.distill import distill
from forerun.cli.generate import generate
from forerun.cli.terminal import one_line, set_up_output

app = typer.Typer(
    help="Speculative decoding: the same answers, sooner.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench, distill, check):
    app.command()(command)


def run() -> None:
    set_up_output()
    try:
        app()
    except ValidationError as error:
        faults = [
            ": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
            for fault in error.errors()
        ]
        _fail(f"{error.title}: {'; '.join(faults)}")
    except SafetensorError as error:
        _fail(f"a safetensors file is damaged or cut short: {error}")
    except TemplateError as error:
        _fail(f"the model's chat template failed: {error}")
    except RecursionError:
        _fail("a file of the model's or the drafter's is nested too deeply")
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
        _fail(str(error))


def _fail(message: str) -> None:
    sys.exit(one_line("error", message))
