"""Speculative decoding for PyTorch inference engines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forerun.config import (
    DecodingConfig,
    DFlashDecodingConfig,
    DraftTargetDecodingConfig,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    Gemma4AssistantDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
    load_decoding_config,
)
from forerun.drafters import TargetParts, build_drafter
from forerun.kernels.verify import SamplingBatch, sample_drafts, verify
from forerun.speculator import Speculator
from forerun.workers import (
    DraftingWorker,
    DraftTargetWorker,
    DSparkWorker,
    Eagle3Worker,
    Gemma4AssistantWorker,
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
    from forerun.integrations import hf_generate as hf_generate

# The lazy names are left out, so that `from forerun import *` works without the hf extra.
__all__ = [
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DSparkWorker",
    "DecodingConfig",
    "DraftTargetDecodingConfig",
    "DraftTargetWorker",
    "DraftingWorker",
    "Eagle3DecodingConfig",
    "Eagle3Worker",
    "Gemma4AssistantDecodingConfig",
    "Gemma4AssistantWorker",
    "MTPDecodingConfig",
    "MTPEagleDynamicTreeWorker",
    "MTPEagleWorker",
    "MTPWorker",
    "NGramDecodingConfig",
    "NGramWorker",
    "SamplingBatch",
    "SamplingParams",
    "SpecWorkerBase",
    "Speculator",
    "TargetParts",
    "build_drafter",
    "get_spec_worker",
    "load_decoding_config",
    "register_worker",
    "sample_drafts",
    "verify",
]


def __getattr__(name: str) -> Any:
    homes = {"LLM": "forerun.engine", "hf_generate": "forerun.integrations"}
    if name not in homes:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    try:
        return getattr(import_module(homes[name]), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"forerun.{name} needs the [hf] extra: {error}") from error
