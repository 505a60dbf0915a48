"""The options of drafting with a smaller model."""

from typing import Any, Literal, Self

from forerun.config.decoding import DEFAULT_TREE_DEPTH, ModelDecodingConfig

DEFAULT_CHAIN_DEPTH = 5
# The scheduler pays for the deep levels only where they are likely to be accepted.
DEFAULT_ADAPTIVE_TREE_DEPTH = 12


class DraftTargetDecodingConfig(ModelDecodingConfig):
    """Drafts with `speculative_model`: a smaller causal model that has the target's tokenizer."""

    decoding_type: Literal["DraftTarget"] = "DraftTarget"
    draft_precision: Literal["auto", "full"] = "auto"
    """`auto` lets the host take a faster one, such as int8. `full` is the target's dtype."""

    def resolve(self) -> Self:
        """Settles the depth, width and size of the drafts."""
        if not self.use_dynamic_tree:
            return self.with_depth(self.depth_or(DEFAULT_CHAIN_DEPTH))
        depth = DEFAULT_ADAPTIVE_TREE_DEPTH if self.is_adaptive else DEFAULT_TREE_DEPTH
        return self.with_depth(self.depth_or(depth))

    def resolve_for(self, drafter: Any) -> Self:
        self.read_from(drafter, "num_caches")
        return self.resolve()
