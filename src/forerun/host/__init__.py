"""The contract between an engine, the host, and a worker."""

from forerun.host.draft_scheduler import DraftPlan, DraftScheduler, StepCost
from forerun.host.drafts import Drafts
from forerun.host.plan import lay_out_step, plan_step, shape_step
from forerun.host.protocols import (
    AttentionMetadata,
    BlockLayer,
    DecoderLayer,
    FeatureLayer,
    WorkerNeeds,
)
from forerun.host.ranks import Ranks
from forerun.host.requests import RequestTable
from forerun.host.step import Phase, SpecMetadata, StepShape, Work, WorkerOutput
from forerun.host.vocab_shards import VocabShards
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
    "Ranks",
    "RequestTable",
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
