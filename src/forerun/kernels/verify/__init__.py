"""The verifier and the draft sampler. docs/verify.md is their manual."""

from forerun.kernels.verify.api import sample_drafts, verify
from forerun.kernels.verify.batch import Feature, SamplingBatch
from forerun.kernels.verify.history import TokenCounts
from forerun.kernels.verify.types import DraftVocab, Method, RelaxedAcceptance, VerifyOutput

__all__ = [
    "DraftVocab",
    "Feature",
    "Method",
    "RelaxedAcceptance",
    "SamplingBatch",
    "TokenCounts",
    "VerifyOutput",
    "sample_drafts",
    "verify",
]
