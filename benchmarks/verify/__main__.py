"""python -m benchmarks.verify COMMAND"""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.results import Record, Results, add_out_option, read_latest
from benchmarks.verify import cases, report, timing, traffic
from benchmarks.verify.contenders import OURS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in {
        "gpu": "time the grid, or part of it",
        "rehearse": "run it at a tiny size, in the interpreter if there is no GPU",
    }.items():
        grid = commands.add_parser(name, help=purpose)
        grid.add_argument("--vocab", type=int, nargs="+", default=cases.VOCABS)
        grid.add_argument("--batch", type=int, nargs="+", default=cases.BATCHES)
        grid.add_argument("--shape", nargs="+", default=cases.SHAPES, choices=cases.SHAPES)
        grid.add_argument("--acceptance", type=float, nargs="+", default=cases.ACCEPTANCES)
        grid.add_argument("--no-nvcc", action="store_true", help="only the Triton peers")
    commands.add_parser("publish", help="put the grid's results into the docs")
    commands.add_parser("traffic", help="count launches and bytes read, into the docs' data")
    commands.add_parser("cpu", help="time the CPU back end, and update the docs")
    for command in commands.choices.values():
        add_out_option(command)
    args = parser.parse_args()

    is_grid = args.command in ("gpu", "rehearse")
    device = "cuda" if torch.cuda.is_available() and is_grid else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if is_grid:
        measure = partial(timing.measure, device=device, nvcc=device == "cuda" and not args.no_nvcc)
    match args.command:
        case "gpu":
            if device != "cuda":
                parser.error("there is no CUDA device; `rehearse` runs without one")
            chosen = cases.grid(args.vocab, args.batch, args.shape, args.acceptance)
            records = _run(chosen, measure, Results(args.out, "verify", device))
            print(report.summary(records, "graph_us"))
        case "rehearse":
            chosen = cases.grid([512], [1], ["chain-2", "tree-4"], args.acceptance[:1])
            records = _run(chosen, measure, Results(args.out, "verify-rehearsal", device))
            print(report.summary(records, "graph_us"))
        case "publish":
            key = [field.name for field in dataclasses.fields(cases.Case)]
            machine, records = read_latest(args.out / "verify.jsonl", key)
            _save(report.DATA / "verify-gpu.json", machine, records)
            report.publish_times("gpu", machine, records, "graph_us")
        case "traffic":
            results = Results(args.out, "verify-traffic", device)
            records = _run(cases.grid(batches=[1], acceptances=[0.8]), traffic.measure, results)
            _save(report.DATA / "verify-traffic.json", results.machine, records)
        case "cpu":
            from benchmarks.verify import cpu

            torch.set_num_threads(1)
            results = Results(args.out, "verify-cpu", device)
            records = _run(cpu.cases(), cpu.measure, results)
            _save(report.DATA / "verify-cpu.json", results.machine, records)
            report.publish_times("cpu", results.machine, records, "cpu_us")
            print(report.summary(records, "cpu_us"))


def _run(
    grid: Sequence[cases.Case], measure: Callable[[cases.Case], Record], results: Results
) -> list[Record]:
    records = [results.add(measure(case)) for case in grid]
    failures = {
        name: result["error"]
        for record in records
        for name, result in record["results"].items()
        if "error" in result
    }
    for name, error in failures.items():
        print(f"{name} failed: {error}")
    if OURS in failures:
        raise SystemExit(f"{OURS} failed in some cases: see {results.path}")
    return records


def _save(path: Path, machine: str, records: Sequence[Record]) -> None:
    lines = ",\n".join(map(json.dumps, records))
    path.write_text(f'{{"machine": {json.dumps(machine)}, "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
