"""Measurements as lines of JSON, each written at once, so a run that is cut short keeps them."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import RESULTS
from benchmarks.machine import describe_machine

Record = dict[str, Any]


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=RESULTS, help="the results' folder")


class Results:
    """`folder/name.jsonl`, to which every run adds."""

    def __init__(self, folder: Path, name: str, device: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.machine = folder / f"{name}.jsonl", describe_machine(device)

    def add(self, record: Record) -> Record:
        with self.path.open("a") as file:
            print(json.dumps(record | {"machine": self.machine}), file=file)
        print(json.dumps(record), flush=True)
        return record


def read_latest(path: Path, key: Sequence[str]) -> tuple[str, list[Record]]:
    """The machine, and the last record of each case. The `key` fields tell cases apart."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    machines = {record.pop("machine") for record in records}
    if len(machines) != 1:
        raise SystemExit(f"{path} must hold results from one machine, not {sorted(machines)}")
    latest = {tuple(record[field] for field in key): record for record in records}
    return machines.pop(), list(latest.values())
