"""A conformance kit for workers and hosts. docs/writing-a-worker.md shows how to use it."""

from forerun.testing.checks import (
    CHECKS,
    Run,
    Subject,
    check_distribution,
    check_drafts,
    check_failures,
    check_no_read_back,
    check_same_tokens,
    check_slot_isolation,
    check_undeclared_fields,
)
from forerun.testing.probes import FailingAllocation, no_read_back
from forerun.testing.reference import Reference
from forerun.testing.toy_host import ToyHost, check_graph_replay, check_worker

__all__ = [
    "CHECKS",
    "FailingAllocation",
    "Reference",
    "Run",
    "Subject",
    "ToyHost",
    "check_distribution",
    "check_drafts",
    "check_failures",
    "check_graph_replay",
    "check_no_read_back",
    "check_same_tokens",
    "check_slot_isolation",
    "check_undeclared_fields",
    "check_worker",
    "no_read_back",
]
