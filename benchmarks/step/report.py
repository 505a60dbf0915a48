"""Tables and curves from the cases that have been measured."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from benchmarks.step.cases import TOKENS_PER_STEP, TRANSFORMERS, WORKERS

LABEL = f"Synthetic: random weights of Qwen3-8B's shape, {TOKENS_PER_STEP} tokens a step by force"

Record = dict[str, Any]


def ratios(record: Record, bandwidth: float) -> dict[str, float]:
    """A step against the time to read its weights, and against its passes alone."""
    read_ms = record["weight_bytes"] / bandwidth * 1e3
    return {
        "read_ms": read_ms,
        "step_over_read": record["step_ms"] / read_ms,
        "outside_passes": 1 - record["passes_ms"] / record["step_ms"],
    }


def tables(records: Sequence[Record]) -> str:
    lines = [
        "| Batch 1 | Context | Tokens a step | Step, ms | Weights, GB | Step / reading them "
        "| Outside the passes | Tokens/s | Over transformers |",
        "|---" * 9 + "|",
    ]
    timed = [record for record in records if "step_ms" in record]
    peer = {
        one["context"]: one["tokens_per_second"] for one in timed if one["worker"] == TRANSFORMERS
    }
    for one in timed:
        if "step_over_read" in one:
            rate, context = one["tokens_per_second"], one["context"]
            lines.append(
                f"| {one['worker']} | {context} | {one['tokens_per_step']:.2f} "
                f"| {one['step_ms']:.2f} | {one['weight_bytes'] / 1e9:.2f} "
                f"| {one['step_over_read']:.2f}x | {one['outside_passes']:.1%} | {rate:.0f} "
                f"| {f'{rate / peer[context]:.2f}x' if context in peer else 'unmeasured'} |"
            )
    lines += [f"\ntransformers at {context}: {rate:.0f} tokens/s" for context, rate in peer.items()]
    for context, curves in _curves(records).items():
        batches = sorted({batch for curve in curves.values() for batch in curve})
        lines.append(f"\n| Tokens/s at {context}, by batch | {' | '.join(map(str, batches))} |")
        lines.append("|---" * (1 + len(batches)) + "|")
        for worker, curve in curves.items():
            cells = [f"{curve[batch]:.0f}" if batch in curve else "" for batch in batches]
            lines.append(f"| {worker} | {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(records: Sequence[Record], machine: str) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    by_context, colours = _curves(records), [*WORKERS, TRANSFORMERS]
    for place, (context, curves) in enumerate(by_context.items(), 1):
        axes = figure.add_subplot(1, len(by_context), place)
        for worker, curve in curves.items():
            axes.plot(curve.keys(), curve.values(), f"C{colours.index(worker)}o-", label=worker)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=f"context {context:,}", xlabel="batch size", ylabel="tokens/s", yscale="log")
        axes.legend(fontsize=8)
    figure.suptitle(f"{LABEL}\n{machine}", fontsize=10)
    return figure


def _curves(records: Sequence[Record]) -> dict[int, dict[str, dict[int, float]]]:
    """Tokens per second by context, worker and batch size."""
    curves: dict[int, dict[str, dict[int, float]]] = {}
    for one in sorted(records, key=lambda record: (record["context"], record["batch"])):
        if "step_ms" in one:
            curve = curves.setdefault(one["context"], {}).setdefault(one["worker"], {})
            curve[one["batch"]] = one["tokens_per_second"]
    return curves
