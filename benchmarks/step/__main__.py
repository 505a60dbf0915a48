"""Whole decode steps in bfloat16, on random weights of Qwen3-8B's shape with forced acceptance.

`gpu PART` adds one part to step.jsonl. `report` joins the parts that are there, as `gpu` also
does at its end. `rehearse` runs the same code on a tiny model, on any device, and keeps no figures.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from benchmarks.results import Record, Results, add_out_option, read_latest
from benchmarks.step import report, timing
from benchmarks.step.cases import PARTS, QWEN3_8B, REHEARSAL, TINY, TRANSFORMERS, Case, Size
from benchmarks.step.models import random_model
from benchmarks.verify.contenders import attempt
from forerun.checkpoints.target import Target


def measure(model: PreTrainedModel | Target, case: Case, size: Size, bandwidth: float) -> Record:
    if not isinstance(model, Target):
        return timing.time_transformers(model, case, size)
    record = timing.time_steps(model, case, size)
    if case.batch == 1:
        # The passes must attend to as much as the timed steps did.
        midway = case._replace(context=round(record["mean_context"]))
        record |= attempt(partial(timing.time_passes, model, midway, size))
    return record | (report.ratios(record, bandwidth) if "passes_ms" in record else {})


def run_part(cases: Sequence[Case], size: Size, device: str, results: Results) -> list[Record]:
    bandwidth = timing.read_bandwidth(size, device)
    records, model = [], random_model(size, device)
    for case in cases:
        # A target takes the model's weights away, so transformers' cases come first.
        if case.worker != TRANSFORMERS and not isinstance(model, Target):
            model = Target(model, share_weights=False)
        measured = attempt(partial(measure, model, case, size, bandwidth))
        records.append(results.add(case._asdict() | {"gb_per_s": bandwidth / 1e9} | measured))
    return records


def summarise(path: Path) -> str:
    """Draws the curves beside the results, and returns the tables."""
    machine, records = read_latest(path, Case._fields)
    report.plot(records, machine).savefig(path.with_suffix(".png"), dpi=110)
    bandwidths = ", ".join(sorted({f"{record['gb_per_s']:.0f}" for record in records}))
    return f"{report.LABEL}\n{machine}; reads {bandwidths} GB/s\n\n{report.tables(records)}"


def rehearse(device: str) -> list[Record]:
    with TemporaryDirectory() as folder:
        results = Results(Path(folder), "step", device)
        records = run_part(REHEARSAL, TINY, device, results)
        summarise(results.path)
    return records


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument("command", choices=["gpu", "report", "rehearse"])
    parser.add_argument("part", nargs="?", choices=PARTS, default="batch-1")
    add_out_option(parser)
    arguments, records = parser.parse_args(), []
    if arguments.command == "rehearse":
        records = rehearse("cuda" if torch.cuda.is_available() else "cpu")
        print(f"Rehearsed {len(records)} cases.")
    else:
        if arguments.command == "gpu":
            if not torch.cuda.is_available():
                parser.error("there is no CUDA device; `rehearse` runs without one")
            results = Results(arguments.out, "step", "cuda")
            records = run_part(PARTS[arguments.part], QWEN3_8B, "cuda", results)
        print(summarise(arguments.out / "step.jsonl"))
    if failed := [json.dumps(record) for record in records if "error" in record]:
        raise SystemExit("\n".join(["These cases failed:", *failed]))


if __name__ == "__main__":
    main()
