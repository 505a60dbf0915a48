"""Turns the JSON results into the tables and plots of docs/performance.md."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.verify.cases import SAMPLINGS
from benchmarks.verify.contenders import OURS
from benchmarks.verify.timing import speedup
from benchmarks.verify.traffic import OURS_SERIAL

DOCS = Path(__file__).parents[2] / "docs"
PAGE, DATA = DOCS / "performance.md", DOCS / "performance"

TIMES = "\N{MULTIPLICATION SIGN}"

Record = dict[str, Any]

GROUPS: dict[str, Callable[[Record], bool]] = {
    "All but `block`": lambda r: r["method"] != "block",
    "Top-k and top-p": lambda r: r["method"] != "block" and r["sampling"].startswith("top"),
    "Sampled trees": lambda r: r["shape"].startswith("tree") and r["sampling"] != "greedy",
    "`block`": lambda r: r["method"] == "block",
}


def summary(records: Sequence[Record], mode: str) -> str:
    rows = []
    for name, belongs in GROUPS.items():
        members = list(filter(belongs, records))
        ratios = [result[0] for record in members if (result := speedup(record, mode))]
        if ratios:
            spread = (geometric_mean(ratios), min(ratios), max(ratios))
            cases = f"{len(ratios)} of {len(members)}"
            rows.append([name, cases, *(f"{ratio:.2f}{TIMES}" for ratio in spread)])
    return _table(["Cases", "Timed", "Geometric mean", "Worst", "Best"], rows)


def publish_times(name: str, run: Record, modes: Sequence[str]) -> None:
    """Rewrites the page's `name` section and plot. The first of `modes` is the headline."""
    header, records, mode = ["V", "B", "Drafts", "Sampling", "Method"], run["cases"], modes[0]
    header += ["Acceptance", "Forerun, µs", "Fastest peer", "Its µs"]
    header += [f"Speed-up, {mode.removesuffix('_us')}" for mode in modes]
    rows = []
    for record in records:
        row = [
            record[key] for key in ("vocab", "batch", "shape", "sampling", "method", "acceptance")
        ]
        if best := speedup(record, mode):
            ours, peer = (f"{record['results'][who][mode]:,.0f}" for who in (OURS, best[1]))
            ratios = [speedup(record, each) for each in modes]
            rows.append([*row, ours, best[1], peer, *(r and f"{r[0]:.2f}{TIMES}" for r in ratios)])
        else:
            rows.append([*row, *["failed"] * (3 + len(modes))])
    _plot(records, mode, DATA / f"verify-{name}.png")
    plot = f"![Speed-up over the fastest peer, for each case]({DATA.name}/verify-{name}.png)"
    parts = [f"{run['machine']}.", summary(records, mode), plot, _folded(_table(header, rows))]
    _replace(name, "\n\n".join(parts))


def publish_traffic(run: Record) -> None:
    header = ["V", "Drafts", "Sampling", "Method", "Launches", "Parallel, MB a request"]
    header += [
        "Serial, MB a token",
        "Serial at B",
        "Leanest peer",
        "Its launches",
        "Its MB a request",
    ]
    rows = []
    for record in run["cases"]:
        peers = {
            name: result for name, result in record["results"].items() if "error" not in result
        }
        ours, serial = peers.pop(OURS), peers.pop(OURS_SERIAL, None)
        row = [record[key] for key in ("vocab", "shape", "sampling", "method")]
        row += [ours["launches"], _megabytes(ours), serial and _megabytes(serial, serial["tokens"])]
        row.append(", ".join(map(str, record["serial_batches"])))
        name = min(peers, key=lambda name: peers[name]["bytes_read"], default=None)
        rows.append(
            row + ([name, peers[name]["launches"], _megabytes(peers[name])] if name else [])
        )
    _replace("traffic", f"{run['machine']}.\n\n{_folded(_table(header, rows))}")


def _megabytes(result: Record, divisor: int = 1) -> str:
    return f"{result['bytes_read'] / divisor / 1e6:.2f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(value or "") for value in line) + " |" for line in lines)


def _folded(table: str) -> str:
    return f"<details><summary>Every case</summary>\n\n{table}\n\n</details>"


def _replace(name: str, text: str) -> None:
    marked = rf"(?<=<!-- verify-{name} -->\n).*?(?=\n<!-- /verify-{name} -->)"
    page, count = re.subn(marked, lambda match: text, PAGE.read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{PAGE} must have one section marked verify-{name}")
    PAGE.write_text(page)


def _plot(records: Sequence[Record], mode: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    timed = [(record, result[0]) for record in records if (result := speedup(record, mode))]
    for offset, method in ((-0.15, "match"), (0.15, "rejection")):
        cases = [(record, ratio) for record, ratio in timed if record["method"] == method]
        heights = [list(SAMPLINGS).index(record["sampling"]) + offset for record, _ in cases]
        axes.scatter([ratio for _, ratio in cases], heights, label=method, alpha=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}" + TIMES)
    axes.set_yticks(range(len(SAMPLINGS)), list(SAMPLINGS))
    axes.invert_yaxis()
    axes.set_xlabel("Speed-up over the fastest peer, one point for each case")
    axes.grid(axis="x", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
