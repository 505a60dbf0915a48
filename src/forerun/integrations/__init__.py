"""Speculation inside other libraries."""

from forerun.integrations.hf import hf_generate

__all__ = ["hf_generate"]
