"""The options of EAGLE-3."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from forerun.config.decoding import DEFAULT_TREE_DEPTH, ModelDecodingConfig

DEFAULT_CHAIN_DEPTH = 3


class Eagle3DecodingConfig(ModelDecodingConfig):
    """Drafts with an EAGLE-3, EAGLE-3.1 or P-EAGLE checkpoint as `speculative_model`."""

    decoding_type: Literal["Eagle3"] = "Eagle3"
    eagle3_layers_to_capture: tuple[Annotated[int, Field(ge=-1)], ...] | None = None
    """Replaces the checkpoint's layers. It is a set, each meaning that zero-based layer's output,
    with -1 for the state after the final norm."""

    def resolve_for(self, drafter: Any) -> Self:
        count = len(self.read_from(drafter, "wiring").feature_layers)
        asked = self.eagle3_layers_to_capture
        if asked is not None and len(set(asked)) != count:
            raise ValueError(
                f"eagle3_layers_to_capture is {list(asked)}, but the drafter reads {count} layers"
            )
        if asked and max(asked) >= drafter.target_layers:
            raise ValueError(
                f"eagle3_layers_to_capture has layer {max(asked)}, but the target has "
                f"{drafter.target_layers}, counted from 0"
            )
        default = DEFAULT_TREE_DEPTH if self.use_dynamic_tree else DEFAULT_CHAIN_DEPTH
        return self.with_depth(self.depth_or(default))
