"""The options of drafting a block in one pass."""

from typing import Any, Literal, Self

from forerun.config.decoding import ModelDecodingConfig


class DSparkDecodingConfig(ModelDecodingConfig):
    """Drafts a block in one pass, with a DSpark or DFlash checkpoint as `speculative_model`."""

    decoding_type: Literal["DSpark"] = "DSpark"

    def resolve(self, block_drafts: int) -> Self:
        """Settles the draft length for a checkpoint whose block predicts that many tokens."""
        depth = self.depth_or(block_drafts)
        if depth > block_drafts:
            raise ValueError(
                f"max_draft_len={depth}, but the checkpoint's block predicts {block_drafts} tokens"
            )
        return self.with_depth(depth)

    def resolve_for(self, drafter: Any) -> Self:
        return self.resolve(self.read_from(drafter, "block").num_drafts)


class DFlashDecodingConfig(DSparkDecodingConfig):
    """The same, under the name that DFlash and DFlash 2 checkpoints go by."""

    decoding_type: Literal["DFlash"] = "DFlash"  # type: ignore[assignment]
