"""Attention over a paged KV cache, with tree masks, and the cache moves that commit a path."""

from forerun.kernels.attention.launch import move_path, paged_attention, store_kv
from forerun.kernels.attention.plan import AttentionKind, PagedPlan

__all__ = ["AttentionKind", "PagedPlan", "move_path", "paged_attention", "store_kv"]
