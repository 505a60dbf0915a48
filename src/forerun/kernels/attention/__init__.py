"""Attention over a paged KV cache, with tree masks, and the cache moves that commit a path."""

from forerun.kernels.attention.launch import move_path, paged_attention, store_kv
from forerun.kernels.attention.plan import PADDING_PAGE, RESERVED_PAGES, AttentionKind, PagedPlan

__all__ = [
    "PADDING_PAGE",
    "RESERVED_PAGES",
    "AttentionKind",
    "PagedPlan",
    "move_path",
    "paged_attention",
    "store_kv",
]
