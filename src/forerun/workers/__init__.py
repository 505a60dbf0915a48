"""One worker per algorithm, and the pieces that a worker of your own can reuse."""

from forerun.workers.base import SpecWorkerBase, phase
from forerun.workers.chain import ChainBuilder
from forerun.workers.dspark import DSparkWorker
from forerun.workers.mtp_dynamic_tree import MTPEagleDynamicTreeWorker
from forerun.workers.mtp_eagle import MTPEagleWorker
from forerun.workers.mtp_vanilla import MTPWorker
from forerun.workers.ngram import NGramWorker
from forerun.workers.plain import PlainWorker
from forerun.workers.rows import defer, kept_rows
from forerun.workers.selection import get_spec_worker, register_worker
from forerun.workers.step import Accepted, accept, commit
from forerun.workers.tree import grow_tree

__all__ = [
    "Accepted",
    "ChainBuilder",
    "DSparkWorker",
    "MTPEagleDynamicTreeWorker",
    "MTPEagleWorker",
    "MTPWorker",
    "NGramWorker",
    "PlainWorker",
    "SpecWorkerBase",
    "accept",
    "commit",
    "defer",
    "get_spec_worker",
    "grow_tree",
    "kept_rows",
    "phase",
    "register_worker",
]
