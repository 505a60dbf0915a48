"""The options of multi-token prediction."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from forerun.config.decoding import DEFAULT_TREE_DEPTH, ModelDecodingConfig

MTPMode = Literal["eagle", "vanilla", "dynamic_tree"]


class MTPDecodingConfig(ModelDecodingConfig):
    """Drafts with multi-token prediction layers: the checkpoint's own, or a distilled head."""

    decoding_type: Literal["MTP"] = "MTP"
    use_mtp_vanilla: bool = False
    """One module and one cache per draft position, even if they must share weights."""

    _mode: MTPMode | None = None
    _layers: int | None = None

    @property
    def mode(self) -> MTPMode | None:
        """Which worker runs. None until `resolve`."""
        return self._mode

    @property
    def num_nextn_predict_layers(self) -> int | None:
        """The checkpoint's. None until `resolve`."""
        return self._layers

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.use_mtp_vanilla and self.use_dynamic_tree:
            raise ValueError("use_mtp_vanilla and use_dynamic_tree exclude each other")
        return self

    @model_validator(mode="before")
    @classmethod
    def _read_deprecated_layer_count(cls, options: Any) -> Any:
        if not isinstance(options, Mapping) or "num_nextn_predict_layers" not in options:
            return options
        options = dict(options)
        if (count := options.pop("num_nextn_predict_layers")) is not None:
            warnings.warn(
                "num_nextn_predict_layers is deprecated: the layer count comes from the "
                "checkpoint. Set max_draft_len instead.",
                FutureWarning,
                stacklevel=3,
            )
            if options.get("max_draft_len") is None:
                options["max_draft_len"] = count
        return options

    def resolve(self, num_nextn_predict_layers: int) -> Self:
        """Settles the mode and the draft length for a checkpoint with that many MTP layers."""
        layers = num_nextn_predict_layers
        if layers < 1:
            raise ValueError(
                "the checkpoint has no MTP layer: fit one with `forerun distill MODEL --out DIR` "
                "and set speculative_model=DIR, or use NGramDecodingConfig, which needs none"
            )
        mode: MTPMode
        depth = self.max_draft_len or layers
        if self.use_dynamic_tree:
            mode, depth = "dynamic_tree", self.depth_or(DEFAULT_TREE_DEPTH)
        elif layers == 1 and not self.use_mtp_vanilla:
            mode = "eagle"
        else:
            mode = "vanilla"
            asked, depth = depth, depth if self.use_mtp_vanilla else min(depth, layers)
            if asked < layers or asked > depth:
                warnings.warn(
                    f"max_draft_len={asked}, but the checkpoint has {layers} MTP layers: drafting "
                    f"{depth} tokens"
                    + (". Set use_mtp_vanilla to reuse the layers" if asked > depth else ""),
                    stacklevel=2,
                )
        resolved = self.with_depth(depth)
        resolved._mode, resolved._layers = mode, layers
        return resolved

    def resolve_for(self, drafter: Any) -> Self:
        layers = 0 if drafter is None else self.read_from(drafter, "num_nextn_predict_layers")
        return self if self.mode else self.resolve(layers)
