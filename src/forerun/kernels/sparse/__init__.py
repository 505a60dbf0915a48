"""Attention in which each row sees its own choice of entries, as DeepSeek's indexers make it."""

from forerun.kernels.sparse.launch import (
    Selection,
    all_entries,
    best_entries,
    entry_spacing,
    sparse_attention,
)

__all__ = [
    "Selection",
    "all_entries",
    "best_entries",
    "entry_spacing",
    "sparse_attention",
]
