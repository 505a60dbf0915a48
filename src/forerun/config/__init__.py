"""Frozen, validated settings: how to speculate, and how to sample."""

from forerun.config.decoding import (
    DecodingConfig,
    ModelDecodingConfig,
    TreeDecodingConfig,
    load_decoding_config,
)
from forerun.config.draft_target import DraftTargetDecodingConfig
from forerun.config.dspark import DSparkDecodingConfig
from forerun.config.mtp import MTPDecodingConfig
from forerun.config.ngram import NGramDecodingConfig
from forerun.config.sampling import SamplingParams

__all__ = [
    "DSparkDecodingConfig",
    "DecodingConfig",
    "DraftTargetDecodingConfig",
    "MTPDecodingConfig",
    "ModelDecodingConfig",
    "NGramDecodingConfig",
    "SamplingParams",
    "TreeDecodingConfig",
    "load_decoding_config",
]
