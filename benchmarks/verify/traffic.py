"""Launches and bytes read per case, counted in Triton's interpreter at full vocabulary size.

Requests don't interact, so one request stands for a batch. Ours is counted on both schedules.
"""

import dataclasses
import functools
from typing import Any
from unittest import mock

from benchmarks.verify.cases import BATCHES, Case, Inputs, make_inputs
from benchmarks.verify.contenders import OURS, Contender, attempt, contenders_for
from benchmarks.verify.interpreter import count_traffic, interpreted
from forerun.kernels.verify import schedule

OURS_SERIAL = f"{OURS} serial"
# Beyond this many logits a request, the peers take minutes a case in the interpreter.
MAX_PEER_LOGITS = 1_300_000


def measure(case: Case) -> dict[str, Any]:
    """`case.batch` is 1."""
    inputs = make_inputs(case, "cpu")
    ours, *peers = contenders_for(case, nvcc=False)
    if inputs.logits.numel() > MAX_PEER_LOGITS:
        peers = []
    results = {c.name: attempt(functools.partial(_count, c, inputs)) for c in (ours, *peers)}
    serial_batches = []
    if case.method != "block":
        nodes = case.num_drafts + 1
        serial_batches = [b for b in BATCHES if schedule.walks_serially(b, nodes, inputs.depth)]
        with mock.patch.object(schedule, "walks_serially", return_value=True):
            results[OURS_SERIAL] = _count(ours, inputs)
    return {**dataclasses.asdict(case), "serial_batches": serial_batches, "results": results}


def _count(contender: Contender, inputs: Inputs) -> dict[str, Any]:
    with interpreted():
        step = contender.prepare(inputs)
        with count_traffic() as traffic:
            counts = step()
    return {**dataclasses.asdict(traffic), "tokens": int(counts[0]) + 1 - contender.bonus}
