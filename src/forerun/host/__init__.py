"""The contract between an engine, the host, and a worker."""

from forerun.host.draft_scheduler import DraftPlan, DraftScheduler, StepCost
from forerun.host.drafts import Drafts
from forerun.host.protocols import (
    AttentionMetadata,
    BlockLayer,
    DecoderLayer,
    FeatureLayer,
    WorkerNeeds,
)
from forerun.host.requests import RequestTable
from forerun.host.step import Phase, SpecMetadata, Work, WorkerOutput, plan_step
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
    "RequestTable",
    "RowLayout",
    "SpecMetadata",
    "StepCost",
    "TreeMask",
    "Work",
    "WorkerNeeds",
    "WorkerOutput",
    "plan_step",
]
