"""The options of drafting with Gemma 4's assistant."""

from typing import Any, Literal, Self

from forerun.config.decoding import DEFAULT_TREE_DEPTH, ModelDecodingConfig

DEFAULT_CHAIN = 4


class Gemma4AssistantDecodingConfig(ModelDecodingConfig):
    """Drafts with an assistant as `speculative_model`, whose layers read the target's own cache."""

    decoding_type: Literal["Gemma4Assistant"] = "Gemma4Assistant"

    def resolve_for(self, drafter: Any) -> Self:
        self.read_from(drafter, "target_caches")
        usual = DEFAULT_TREE_DEPTH if self.use_dynamic_tree else DEFAULT_CHAIN
        return self.with_depth(self.depth_or(usual))
