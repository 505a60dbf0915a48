"""Drafting with no model: from a request's own text, and from the target's earlier logits."""

from forerun.kernels.lookup.launch import grow_ngram_tree, likeliest_tokens, recycle
from forerun.kernels.lookup.pool import CANDIDATES, ScoredRows, pool_shape

__all__ = [
    "CANDIDATES",
    "ScoredRows",
    "grow_ngram_tree",
    "likeliest_tokens",
    "pool_shape",
    "recycle",
]
