"""Frozen, validated settings: how to speculate, and how to sample."""

from forerun.config.decoding import (
    DecodingConfig,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    ResolvedDSparkConfig,
    ResolvedMTPConfig,
    load_decoding_config,
)
from forerun.config.sampling import SamplingParams

__all__ = [
    "DSparkDecodingConfig",
    "DecodingConfig",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "ResolvedDSparkConfig",
    "ResolvedMTPConfig",
    "SamplingParams",
    "load_decoding_config",
]
