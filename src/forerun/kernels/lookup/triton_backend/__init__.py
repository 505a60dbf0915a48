"""Recycling and tree growing in Triton. docs/kernels.md describes their design."""

from forerun.kernels.lookup.triton_backend.grow import grow_ngram_tree
from forerun.kernels.lookup.triton_backend.recycle import likeliest_tokens, recycle

__all__ = ["grow_ngram_tree", "likeliest_tokens", "recycle"]
