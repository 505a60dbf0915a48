"""One worker per algorithm, and the pieces that a worker of your own can reuse."""

from forerun.workers.assistant import Gemma4AssistantWorker
from forerun.workers.base import SpecWorkerBase, phase
from forerun.workers.chain import ChainBuilder
from forerun.workers.draft_target import DraftTargetWorker
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.dspark import DSparkWorker
from forerun.workers.eagle3 import Eagle3Worker
from forerun.workers.mtp import mtp_worker
from forerun.workers.mtp_dynamic_tree import MTPEagleDynamicTreeWorker
from forerun.workers.mtp_eagle import MTPEagleWorker
from forerun.workers.mtp_vanilla import MTPWorker
from forerun.workers.ngram import NGramWorker
from forerun.workers.plain import PlainWorker
from forerun.workers.registry import (
    DrafterLoader,
    get_spec_worker,
    load_draft_model,
    register_worker,
)
from forerun.workers.rows import defer, kept_rows
from forerun.workers.step import Accepted, accept, commit
from forerun.workers.tree import grow_tree

__all__ = [
    "Accepted",
    "ChainBuilder",
    "DSparkWorker",
    "DraftStep",
    "DraftTargetWorker",
    "DrafterLoader",
    "DraftingWorker",
    "Eagle3Worker",
    "Gemma4AssistantWorker",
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
    "load_draft_model",
    "mtp_worker",
    "phase",
    "register_worker",
]
