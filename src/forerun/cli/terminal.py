"""Writing to the terminal. File names, keys and a model's answers may hold its control codes."""

import logging
import re
import sys
import textwrap
import warnings
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from transformers.utils import logging as transformers_logging

MAX_MESSAGE_CHARACTERS = 2000

_CONTROLS_AND_SURROGATES = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object, keep: str = "") -> str:
    """Spells control characters out, as in `\\x1b`, except those in `keep`."""
    return _CONTROLS_AND_SURROGATES.sub(
        lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text)
    )


def one_line(kind: str, message: object) -> str:
    text = textwrap.shorten(printable(message, keep="\n\t"), MAX_MESSAGE_CHARACTERS)
    return f"forerun: {kind}: {text}"


def progress_bars() -> Progress:
    """Bars on standard error, each with a `remark` field."""
    remark = TextColumn("{task.fields[remark]}", markup=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), remark)
    return Progress(*columns, console=Console(stderr=True), speed_estimate_period=900)


def set_up_output() -> None:
    """Has libraries' warnings and logs shown as our own messages are."""
    # A model can write characters that a narrow console can't show.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = _show_warning
    transformers_logging.disable_progress_bar()
    for handler in transformers_logging.get_logger().handlers:
        handler.setFormatter(_PrintableFormatter())


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    print(one_line("warning", message), file=sys.stderr)


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # transformers colours its loading report.
        return printable(re.sub(r"\x1b\[\d+m", "", super().format(record)), keep="\n\t")
