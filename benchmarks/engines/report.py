"""The comparison's ratios, table and chart."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from matplotlib.figure import Figure

from forerun.cli.lineup import PLAIN

OURS, TRANSFORMERS, LLAMA_CPP = "Forerun", "transformers", "llama.cpp"
COLOURS = {TRANSFORMERS: "#b4bac2", LLAMA_CPP: "#6e7781", OURS: "#1f6feb"}

Row = dict[str, Any]
speed = itemgetter("tokens_per_second")


def best_worker(rows: Sequence[Row]) -> Row:
    return max((row for row in rows if row["engine"] == OURS and row["mode"] != PLAIN), key=speed)


def ratios(rows: Sequence[Row]) -> dict[str, float]:
    plain = {row["engine"]: speed(row) for row in rows if row["mode"] == PLAIN}
    fastest = {name: max(speed(row) for row in rows if row["engine"] == name) for name in plain}
    best = speed(best_worker(rows))
    found = {
        "best worker / our plain": best / plain[OURS],
        "best worker / llama.cpp's plain": best / plain[LLAMA_CPP],
        "best worker / llama.cpp's fastest": best / fastest[LLAMA_CPP],
    }
    if TRANSFORMERS in plain:
        found["best worker / transformers' fastest"] = best / fastest[TRANSFORMERS]
        found["our plain / transformers' plain"] = plain[OURS] / plain[TRANSFORMERS]
    return found


def print_tables(results: dict[str, Any]) -> None:
    print(f"\n{results['setting']}\n{results['machine']}\n")
    print("| Engine | Mode | Setting | Tokens/s | Tokens |\n|---|---|---|---|---|")
    for row in results["rows"]:
        names = f"{row['engine']} | {row['mode']} | {row['setting']}"
        print(f"| {names} | {speed(row):.1f} | {row['tokens']} |")
    print("\n| Ratio | |\n|---|---|")
    for name, ratio in results["ratios"].items():
        print(f"| {name} | {ratio:.2f}x |")
    print("\n| Step | Greedy, ms | Top-p, ms | Extra |\n|---|---|---|---|")
    for name, cost in results["top_p"].items():
        greedy, sampled = cost["step_ms"]["greedy"], cost["step_ms"]["top-p"]
        print(f"| {name} | {greedy:.2f} | {sampled:.2f} | {cost['extra']:+.1%} |")


def chart(results: dict[str, Any]) -> Figure:
    engines = list(COLOURS)
    rows = sorted(results["rows"], key=lambda row: (engines.index(row["engine"]), speed(row)))
    # Half a bar's gap sets the engines apart.
    places = [index + engines.index(row["engine"]) / 2 for index, row in enumerate(rows)]
    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [COLOURS[row["engine"]] for row in rows]
    axes.bar_label(axes.barh(places, [*map(speed, rows)], color=colours), fmt="%.0f", padding=4)
    axes.set_yticks(places, [f"{row['engine']}, {row['mode']}" for row in rows])
    axes.set(xticks=[], xmargin=0.08, ymargin=0.02, frame_on=False)
    axes.tick_params(length=0)
    axes.invert_yaxis()
    figure.suptitle(f"Tokens per second: {results['setting']}", fontsize=11)
    figure.supxlabel(results["machine"], fontsize=8, color=COLOURS[LLAMA_CPP])
    return figure
