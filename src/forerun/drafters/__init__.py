"""Draft models, built over layers that the host supplies."""

from forerun.drafters.draft_model import DraftModel
from forerun.drafters.dspark import BlockShape, DSparkDrafter
from forerun.drafters.eagle3 import Eagle3Drafter, Eagle3Wiring
from forerun.drafters.formats import LayerSpec, TargetParts, build_drafter
from forerun.drafters.markov import MarkovHead
from forerun.drafters.mtp import MTPDrafter, MTPModule
from forerun.drafters.vocabulary import Vocabulary

__all__ = [
    "BlockShape",
    "DSparkDrafter",
    "DraftModel",
    "Eagle3Drafter",
    "Eagle3Wiring",
    "LayerSpec",
    "MTPDrafter",
    "MTPModule",
    "MarkovHead",
    "TargetParts",
    "Vocabulary",
    "build_drafter",
]
