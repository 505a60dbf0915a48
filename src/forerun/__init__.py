"""Speculative decoding for PyTorch inference engines."""

from typing import TYPE_CHECKING, Any

from forerun.config import (
    DecodingConfig,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
    load_decoding_config,
)
from forerun.kernels.verify import SamplingBatch, sample_drafts, verify
from forerun.workers import (
    DSparkWorker,
    MTPEagleDynamicTreeWorker,
    MTPEagleWorker,
    MTPWorker,
    NGramWorker,
    SpecWorkerBase,
    get_spec_worker,
    register_worker,
)

if TYPE_CHECKING:
    from forerun.engine import LLM as LLM

# LLM is left out, so that `from forerun import *` works without the hf extra.
__all__ = [
    "DSparkDecodingConfig",
    "DSparkWorker",
    "DecodingConfig",
    "MTPDecodingConfig",
    "MTPEagleDynamicTreeWorker",
    "MTPEagleWorker",
    "MTPWorker",
    "NGramDecodingConfig",
    "NGramWorker",
    "SamplingBatch",
    "SamplingParams",
    "SpecWorkerBase",
    "get_spec_worker",
    "load_decoding_config",
    "register_worker",
    "sample_drafts",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    try:
        from forerun.engine import LLM
    except ModuleNotFoundError as error:
        raise ImportError(f"forerun.LLM needs the [hf] extra: {error}") from error
    return LLM
