"""python -m benchmarks.verify COMMAND"""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.machine import describe_machine
from benchmarks.verify import cases, peer_files, report, timing, traffic
from benchmarks.verify.contenders import OURS

RESULTS = Path(__file__).parents[2] / "results"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify")
    commands = parser.add_subparsers(dest="command", required=True)
    fetch = commands.add_parser("fetch", help="download the peers' kernels into .peers/")
    fetch.add_argument("--python-version", help="of the machine that will run them, as 3.12")
    gpu = commands.add_parser("gpu", help="time the grid, or part of it, into results/")
    gpu.add_argument("--vocab", type=int, nargs="+", default=cases.VOCABS)
    gpu.add_argument("--batch", type=int, nargs="+", default=cases.BATCHES)
    gpu.add_argument("--shape", nargs="+", default=cases.SHAPES)
    commands.add_parser("publish", help="put the grid's results into the docs")
    commands.add_parser("rehearse", help="run a tiny grid, in the interpreter if there is no GPU")
    commands.add_parser("traffic", help="count launches and bytes read, and update the docs")
    commands.add_parser("cpu", help="time the CPU back end, and update the docs")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() and args.command != "traffic" else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    match args.command:
        case "fetch":
            peer_files.fetch(args.python_version)
        case "gpu":
            if device != "cuda":
                parser.error("there is no CUDA device; `rehearse` runs without one")
            name = "-".join(["verify-gpu", *map(str, args.vocab + args.batch)])
            grid = cases.grid(args.vocab, args.batch, args.shape)
            run = _run(
                grid, lambda case: timing.measure(case, device), RESULTS / f"{name}.json", device
            )
            print(report.summary(run["cases"], "graph_us"))
        case "publish":
            _publish_gpu()
        case "rehearse":
            vocab = cases.VOCABS[-1] if device == "cuda" else 512
            grid = cases.grid([vocab], [2], ["chain-3", "tree-6"], [0.8])
            _run(
                grid, lambda c: timing.measure(c, device), RESULTS / "verify-rehearsal.json", device
            )
        case "traffic":
            grid = cases.grid(batches=[1], acceptances=[0.8])
            report.publish_traffic(_run(grid, traffic.measure, report.DATA / "verify-traffic.json"))
        case "cpu":
            from benchmarks.verify import cpu

            run = _run(cpu.cases(), cpu.measure, report.DATA / "verify-cpu.json")
            report.publish_times("cpu", run, ["cpu_us"])
            print(report.summary(run["cases"], "cpu_us"))


def _run(
    grid: Sequence[cases.Case],
    measure: Callable[[cases.Case], dict[str, Any]],
    path: Path,
    device: str = "cpu",
) -> dict[str, Any]:
    """Saves after every case, so that a run which is cut short keeps what it measured."""
    machine, records = describe_machine(device), []
    for case in grid:
        records.append(measure(case))
        _save(path, machine, records)
        print(*vars(case).values())
        for name, result in records[-1]["results"].items():
            print(f"    {name}: {result}", flush=True)
    if any("error" in record["results"][OURS] for record in records):
        raise SystemExit(f"{OURS} failed in some cases: see {path}")
    return {"machine": machine, "cases": records}


def _save(path: Path, machine: str, records: Sequence[dict[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    lines = ",\n".join(map(json.dumps, records))
    path.write_text(f'{{"machine": {json.dumps(machine)}, "cases": [\n{lines}\n]}}\n')


def _publish_gpu() -> None:
    runs = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("verify-gpu-*.json"))]
    machines = {run["machine"] for run in runs}
    if len(machines) != 1:
        raise SystemExit(f"expected results from one machine in {RESULTS}, found {len(machines)}")
    run = {"machine": machines.pop(), "cases": [case for run in runs for case in run["cases"]]}
    _save(report.DATA / "verify-gpu.json", run["machine"], run["cases"])
    report.publish_times("gpu", run, ["graph_us", "eager_us"])


if __name__ == "__main__":
    main()
