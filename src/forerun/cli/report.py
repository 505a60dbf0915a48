"""Showing `forerun bench`'s figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from forerun.cli.terminal import printable

Row = dict[str, Any]
SHOWN_POSITIONS = 7


def print_table(rows: Sequence[Row], num_prompts: int) -> None:
    """The first row is the baseline."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("", overflow="fold")
    for title in ("tokens/s", "gain", "first\ntoken", "tokens\n/step", "same\noutput"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("accepted at\neach position, %")
    for row in rows:
        divergences, shares = row["divergences"], row["acceptance_by_position"][:SHOWN_POSITIONS]
        table.add_row(
            row["name"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['tokens_per_second'] / rows[0]['tokens_per_second']:.2f}x",
            f"{row['first_token_ms']:.0f} ms",
            f"{row['tokens_per_step']:.2f}",
            "n/a" if divergences is None else f"{num_prompts - len(divergences)}/{num_prompts}",
            " ".join(f"{100 * share:.0f}" for share in shares),
        )
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    if len(rows[0]["tokens_per_step_by_category"]) > 1:
        console.print(_category_table(rows))
    for row in rows:
        if row["divergences"]:
            worst = max(row["divergences"], key=lambda divergence: divergence["margin"])
            console.print(
                f"{row['name']}: the widest logit margin at which it parts from plain decoding is "
                f"{worst['margin']:.3f} (prompt {worst['prompt'] + 1}, token {worst['token'] + 1})."
            )


def _category_table(rows: Sequence[Row]) -> Table:
    plain, *others = rows
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("gain (tokens/step)", overflow="fold")
    for title in (f"{plain['name']}\ntokens/s", *(row["name"] for row in others)):
        table.add_column(title, justify="right", overflow="fold")
    for category, baseline in plain["tokens_per_second_by_category"].items():
        cells = [
            f"{row['tokens_per_second_by_category'][category] / baseline:.2f}x "
            f"({row['tokens_per_step_by_category'][category]:.2f})"
            for row in others
        ]
        table.add_row(printable(category), f"{baseline:.1f}", *cells)
    return table


def save_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    # Only a plot should pay for this import.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.8 + 0.32 * len(rows)), layout="constrained")
    speed, acceptance = figure.subplots(1, 2)
    colours = ["0.6", *(f"C{index}" for index in range(len(rows) - 1))]
    bars = speed.barh(range(len(rows)), [row["tokens_per_second"] for row in rows], color=colours)
    speed.bar_label(bars, fmt="%.0f", padding=3)
    speed.set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False)
    speed.set(xlabel="tokens/s", xmargin=0.12)
    speed.invert_yaxis()
    for row, colour in zip(rows, colours, strict=True):
        shares = row["acceptance_by_position"]
        acceptance.plot(range(1, len(shares) + 1), shares, "o-", color=colour)
    acceptance.set(xlabel="draft position", ylabel="share of steps accepting it", ylim=(0, 1))
    acceptance.xaxis.get_major_locator().set_params(integer=True)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)
