"""Turns the JSON results into the summaries and plots of docs/performance.md."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import Record
from benchmarks.verify.cases import SAMPLINGS
from benchmarks.verify.timing import speedup

DOCS = Path(__file__).parents[2] / "docs"
PAGE, DATA = DOCS / "performance.md", DOCS / "performance"

TIMES = "\N{MULTIPLICATION SIGN}"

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


def publish_times(name: str, machine: str, records: Sequence[Record], mode: str) -> None:
    """Rewrites the page's `name` section and its plot."""
    _plot(records, mode, DATA / f"verify-{name}.png")
    plot = f"![Speed-up over the fastest peer, for each case]({DATA.name}/verify-{name}.png)"
    _replace(name, "\n\n".join([f"{machine}.", summary(records, mode), plot]))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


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
