"""Frozen, validated settings: how to speculate, and how to sample."""

from forerun.config.sampling import SamplingParams

__all__ = ["SamplingParams"]
