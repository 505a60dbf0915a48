"""The contract between an engine, the host, and a worker."""

from forerun.host.drafts import Drafts
from forerun.host.parallel.ranks import Ranks
from forerun.host.parallel.vocab_shards import VocabShards
from forerun.host.plan import lay_out_step, plan_step, shape_step
from forerun.host.protocols import (
    AttentionMetadata,
    BlockLayer,
    DecoderLayer,
    FeatureLayer,
    WorkerNeeds,
)
from forerun.host.requests import RequestTable
from forerun.host.scheduling.draft_scheduler import DraftPlan, DraftScheduler, StepCost
from forerun.host.step import Phase, Prices, SpecMetadata, StepShape, Work, WorkerOutput
from forerun.host.updates import RequestUpdate
from forerun.kernels.layout import RowLayout, TreeMask

__all__ = [
    "AttentionMetadata",
    "BlockLayer",
    "DecoderLayer",
    "DraftPlan",
    "DraftScheduler",
    "Drafts",
    "FeatureLayer",
    "Phase",
    "Prices",
    "Ranks",
    "RequestTable",
    "RequestUpdate",
    "RowLayout",
    "SpecMetadata",
    "StepCost",
    "StepShape",
    "TreeMask",
    "VocabShards",
    "Work",
    "WorkerNeeds",
    "WorkerOutput",
    "lay_out_step",
    "plan_step",
    "shape_step",
]
