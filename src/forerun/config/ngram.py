"""The options of drafting without weights."""

from typing import Literal

from pydantic import Field

from forerun.config.decoding import (
    DEFAULT_TREE_DRAFTS,
    MAX_TREE_WIDTH,
    DraftLen,
    TreeDecodingConfig,
)

DEFAULT_NGRAM_WIDTH = 6


class NGramDecodingConfig(TreeDecodingConfig):
    """Drafts from the request's own text and the target's earlier logits. It needs no weights.

    A tree has up to `dynamic_tree_max_topK` nodes at each depth.
    """

    decoding_type: Literal["NGram"] = "NGram"
    max_draft_len: DraftLen = 7
    max_matching_ngram_size: int = Field(default=8, ge=1, le=64)
    is_public_pool: bool = False
    """Let requests learn from each other. One user's text then shapes another's timing."""

    @property
    def method(self) -> Literal["match", "rejection", "block"]:
        # Requests with one seed share their noise, so a public pool's drafts can depend on it.
        # That would bias rejection sampling. Matching accepts such drafts as often, and is exact.
        return "match" if self.is_public_pool else super().method

    @property
    def max_depth(self) -> int:
        return min(self.max_draft_len, self.max_drafts)

    @property
    def max_drafts(self) -> int:
        if self.max_total_draft_tokens or not self.use_dynamic_tree:
            return self.max_total_draft_tokens or self.max_draft_len
        most = self.max_draft_len * (self.dynamic_tree_max_topK or MAX_TREE_WIDTH)
        return min(max(DEFAULT_TREE_DRAFTS, self.max_draft_len), most)

    @property
    def tree_width(self) -> int:
        if not self.use_dynamic_tree:
            return 1
        # Most of a tree's nodes lie in its upper levels.
        width = max(
            DEFAULT_NGRAM_WIDTH, self.max_drafts // 3, -(-self.max_drafts // self.max_depth)
        )
        return self.dynamic_tree_max_topK or min(width, MAX_TREE_WIDTH)

    def _tree_shape(self, depth: int) -> dict[str, int]:
        width, size = self.tree_width, self.max_drafts
        if size > depth * width:
            raise ValueError(
                f"an n-gram tree of max_draft_len={depth} and dynamic_tree_max_topK={width} has at "
                f"most {depth * width} nodes, not max_total_draft_tokens={size}"
            )
        return {"dynamic_tree_max_topK": width, "max_total_draft_tokens": size}


DEFAULT_NGRAM_TREE = NGramDecodingConfig(use_dynamic_tree=True, max_draft_len=10)
"""What the command line drafts with, for a model that has no head."""
