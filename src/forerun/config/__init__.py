"""Frozen, validated settings: how to speculate, and how to sample."""

from forerun.config.assistant import Gemma4AssistantDecodingConfig
from forerun.config.decoding import (
    DecodingConfig,
    ModelDecodingConfig,
    TreeDecodingConfig,
    load_decoding_config,
)
from forerun.config.draft_target import DraftTargetDecodingConfig
from forerun.config.dspark import DFlashDecodingConfig, DSparkDecodingConfig
from forerun.config.eagle3 import Eagle3DecodingConfig
from forerun.config.mtp import MTPDecodingConfig
from forerun.config.ngram import NGramDecodingConfig
from forerun.config.sampling import SamplingParams

__all__ = [
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DecodingConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "Gemma4AssistantDecodingConfig",
    "MTPDecodingConfig",
    "ModelDecodingConfig",
    "NGramDecodingConfig",
    "SamplingParams",
    "TreeDecodingConfig",
    "load_decoding_config",
]
