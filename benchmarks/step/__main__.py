"""Whole decode steps in bfloat16, on random weights of Qwen3-8B's shape with forced acceptance.

`gpu PART` measures one part into results/. `report` joins the parts that are there, as `gpu` also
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

from benchmarks.gpu_check import RESULTS
from benchmarks.machine import describe_machine
from benchmarks.step import report, timing
from benchmarks.step.cases import PARTS, QWEN3_8B, REHEARSAL, TINY, TRANSFORMERS, Case, Size
from benchmarks.step.models import random_model
from benchmarks.verify.contenders import attempt
from forerun.checkpoints.target import Target


def measure(
    model: PreTrainedModel | Target, case: Case, size: Size, bandwidth: float
) -> report.Record:
    if not isinstance(model, Target):
        return timing.time_transformers(model, case, size)
    record = timing.time_steps(model, case, size)
    if case.batch == 1:
        # The passes must attend to as much as the timed steps did.
        midway = case._replace(context=round(record["mean_context"]))
        record |= attempt(partial(timing.time_passes, model, midway, size))
    return record | (report.ratios(record, bandwidth) if "passes_ms" in record else {})


def run_part(cases: Sequence[Case], size: Size, device: str, path: Path) -> list[report.Record]:
    """Saves after every case, so that a run which is cut short keeps what it measured."""
    bandwidth = timing.read_bandwidth(size, device)
    records: list[report.Record] = []
    part = {"machine": describe_machine(device), "gb_per_s": bandwidth / 1e9, "cases": records}
    model = random_model(size, device)
    for case in cases:
        # A target takes the model's weights away, so transformers' cases come first.
        if case.worker != TRANSFORMERS and not isinstance(model, Target):
            model = Target(model, share_weights=False)
        records.append(case._asdict() | attempt(partial(measure, model, case, size, bandwidth)))
        path.write_text(json.dumps(part, indent=1))
    return records


def join_parts(folder: Path) -> str:
    """Writes step.json and step.png there, and returns the tables."""
    parts = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("step-*.json"))}
    machines = {part["machine"] for part in parts.values()}
    if len(machines) != 1:
        raise SystemExit(f"{folder} must hold parts from one machine, not {sorted(machines)}")
    records, machine = [one for part in parts.values() for one in part["cases"]], machines.pop()
    (folder / "step.json").write_text(json.dumps({"label": report.LABEL, **parts}, indent=1))
    report.plot(records, machine).savefig(folder / "step.png", dpi=110)
    bandwidths = ", ".join(f"{part['gb_per_s']:.0f}" for part in parts.values())
    return (
        f"{report.LABEL}\n{machine}; each part read {bandwidths} GB/s\n\n{report.tables(records)}"
    )


def rehearse(device: str) -> list[report.Record]:
    with TemporaryDirectory() as folder:
        records = run_part(REHEARSAL, TINY, device, Path(folder, "step-rehearsal.json"))
        join_parts(Path(folder))
    return records


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("gpu").add_argument("part", choices=PARTS)
    commands.add_parser("report")
    commands.add_parser("rehearse")
    arguments, records = parser.parse_args(), []
    if arguments.command == "rehearse":
        records = rehearse("cuda" if torch.cuda.is_available() else "cpu")
        print(f"Rehearsed {len(records)} cases.")
    else:
        if arguments.command == "gpu":
            if not torch.cuda.is_available():
                parser.error("there is no CUDA device; `rehearse` runs without one")
            RESULTS.mkdir(exist_ok=True)
            path = RESULTS / f"step-{arguments.part}.json"
            records = run_part(PARTS[arguments.part], QWEN3_8B, "cuda", path)
        print(join_parts(RESULTS))
    if failed := [json.dumps(record) for record in records if "error" in record]:
        raise SystemExit("\n".join(["These cases failed:", *failed]))


if __name__ == "__main__":
    main()
