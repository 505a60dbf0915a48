"""How to speculate. Field names are TensorRT-LLM's, so that its YAML carries over."""

import json
import warnings
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

MAX_DRAFT_LEN = 64
MAX_TREE_DRAFTS = 255
MAX_TREE_WIDTH = 32
DEFAULT_TREE_DEPTH = 6
DEFAULT_TREE_WIDTH = 4
DEFAULT_TREE_DRAFTS = 15

DraftLen = Annotated[int, Field(ge=1, le=MAX_DRAFT_LEN)]


class DecodingConfig(BaseModel):
    """The options that every worker has. A worker of your own can take this, or a subclass."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    worker_type: ClassVar[type | None] = None
    """Set by `register_worker`."""

    max_draft_len: DraftLen | None = None
    """The most drafts on one path."""

    use_rejection_sampling: bool = False
    use_block_verification: bool = False
    """Implies rejection sampling."""

    use_relaxed_acceptance_for_thinking: bool = False
    """Lossy: while a request thinks, accept drafts that are nearly the target's best."""
    relaxed_topk: PositiveInt = 1
    relaxed_delta: float = Field(default=0.0, ge=0)
    begin_thinking_phase_token: NonNegativeInt = 128798
    end_thinking_phase_token: NonNegativeInt = 128799

    adaptive_draft_len: bool = True
    """Verify only as many drafts as pay for themselves. Either of the next two overrides it."""
    draft_len_schedule: dict[PositiveInt, NonNegativeInt] | None = None
    """Maps a batch size to the draft length up to that size. Larger batches don't speculate."""
    max_concurrency: PositiveInt | None = None
    """Larger batches don't speculate."""

    @property
    def method(self) -> Literal["match", "rejection", "block"]:
        if self.use_block_verification:
            return "block"
        return "rejection" if self.use_rejection_sampling else "match"

    @model_validator(mode="after")
    def _check_relaxation(self) -> Self:
        if self.use_relaxed_acceptance_for_thinking:
            if self.method != "match":
                raise ValueError("use_relaxed_acceptance_for_thinking excludes rejection sampling")
            if self.begin_thinking_phase_token == self.end_thinking_phase_token:
                raise ValueError("the thinking phase must begin and end with different tokens")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.draft_len_schedule is None:
            return self
        if not self.draft_len_schedule:
            raise ValueError("draft_len_schedule is empty")
        if self.max_concurrency is not None:
            raise ValueError("set draft_len_schedule or max_concurrency, not both")
        longest = max(self.draft_len_schedule.values())
        if self.max_draft_len is not None and longest > self.max_draft_len:
            raise ValueError(
                f"draft_len_schedule asks for {longest} drafts, above "
                f"max_draft_len={self.max_draft_len}"
            )
        return self

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """Reads YAML or JSON. The options may stand alone, or under `speculative_config`."""
        return cls.model_validate(read_options(path))

    def to_file(self, path: str | PathLike[str]) -> None:
        """Writes JSON if the name ends in `.json`, and otherwise YAML."""
        if Path(path).suffix.lower() == ".json":
            text = self.model_dump_json(indent=2)
        else:
            import yaml

            text = yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)
        Path(path).write_text(text, encoding="utf-8")


def read_options(path: str | PathLike[str]) -> dict[str, Any]:
    """The mapping in a config file. YAML needs the `hf` extra."""
    with open(path, "rb") as file:
        if Path(path).suffix.lower() == ".json":
            try:
                options = json.load(file)
            except ValueError as error:
                raise ValueError(f"{path} is not valid JSON: {error}") from None
        else:
            import yaml

            options = yaml.safe_load(file)
    if isinstance(options, dict) and set(options) == {"speculative_config"}:
        options = options["speculative_config"]
    if not isinstance(options, dict):
        raise ValueError(f"{path} holds no mapping of options")
    return options


class NGramDecodingConfig(DecodingConfig):
    """Drafts by looking the latest tokens up in the request's own text. It needs no weights."""

    decoding_type: Literal["NGram"] = "NGram"
    max_draft_len: DraftLen = 7
    max_matching_ngram_size: int = Field(default=8, ge=1, le=64)


class ModelDecodingConfig(DecodingConfig):
    """The options of drafters that have weights, and can draft trees."""

    speculative_model: str | None = Field(
        default=None, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    """The drafter's folder or hub id. By default, the target's own checkpoint."""

    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: Annotated[int, Field(ge=1, le=MAX_TREE_WIDTH)] | None = None
    """How many nodes are expanded at each depth, and how many children each gets."""
    max_total_draft_tokens: Annotated[int, Field(ge=1, le=MAX_TREE_DRAFTS)] | None = None
    """How many of a tree's nodes are verified."""
    use_ngram_grafts: bool = True
    """Let continuations from the request's own text compete for a tree's nodes."""

    @field_validator("speculative_model", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        return fspath(value) if isinstance(value, PathLike) else value

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.use_dynamic_tree:
            if self.use_block_verification:
                raise ValueError("use_block_verification is for chains, not use_dynamic_tree")
            if self.max_draft_len is not None:
                self._settle_shape(self.max_draft_len)
        elif self.dynamic_tree_max_topK is not None:
            raise ValueError("dynamic_tree_max_topK needs use_dynamic_tree")
        elif self.max_total_draft_tokens not in (None, self.max_draft_len):
            raise ValueError(
                "max_total_draft_tokens differs from max_draft_len, which needs use_dynamic_tree"
            )
        return self

    def _depth_or(self, default: int) -> int:
        return self.max_draft_len or min(default, self.max_total_draft_tokens or default)

    def _settle_shape(self, depth: int) -> dict[str, Any]:
        """The user's options, with the depth, width and size of the drafts filled in."""
        options = self.model_dump() | {"max_draft_len": depth, "max_total_draft_tokens": depth}
        if not self.use_dynamic_tree:
            return options
        width = self.dynamic_tree_max_topK or DEFAULT_TREE_WIDTH
        candidates = width + (depth - 1) * width**2
        size = self.max_total_draft_tokens or min(max(DEFAULT_TREE_DRAFTS, depth), candidates)
        if not depth <= size <= candidates:
            raise ValueError(
                f"a tree of max_draft_len={depth} and dynamic_tree_max_topK={width} has from "
                f"{depth} to {candidates} nodes, not max_total_draft_tokens={size}"
            )
        return options | {"dynamic_tree_max_topK": width, "max_total_draft_tokens": size}


class _MTPOptions(ModelDecodingConfig):
    decoding_type: Literal["MTP"] = "MTP"
    use_mtp_vanilla: bool = False
    """One module and one cache per draft position, even if they must share weights."""

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.use_mtp_vanilla and self.use_dynamic_tree:
            raise ValueError("use_mtp_vanilla and use_dynamic_tree exclude each other")
        return self


class ResolvedMTPConfig(_MTPOptions):
    """An `MTPDecodingConfig`, settled against a checkpoint. The MTP workers take this."""

    mode: Literal["eagle", "vanilla", "dynamic_tree"]
    max_draft_len: DraftLen
    max_total_draft_tokens: int
    num_nextn_predict_layers: PositiveInt


class MTPDecodingConfig(_MTPOptions):
    """Drafts with multi-token prediction layers: the checkpoint's own, or a distilled head."""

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

    def resolve(self, num_nextn_predict_layers: int) -> ResolvedMTPConfig:
        """Settles the mode and the draft length for a checkpoint with that many MTP layers."""
        layers = num_nextn_predict_layers
        if layers < 1:
            raise ValueError(
                "the checkpoint has no MTP layer: fit one with `forerun distill MODEL --out DIR` "
                "and set speculative_model=DIR, or use NGramDecodingConfig, which needs none"
            )
        depth = self.max_draft_len or layers
        if self.use_dynamic_tree:
            mode, depth = "dynamic_tree", self._depth_or(DEFAULT_TREE_DEPTH)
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
        options = self._settle_shape(depth) | {"mode": mode, "num_nextn_predict_layers": layers}
        if self.draft_len_schedule and self.max_draft_len:
            clamped = {size: min(n, depth) for size, n in self.draft_len_schedule.items()}
            options["draft_len_schedule"] = clamped
        return ResolvedMTPConfig.model_validate(options)


class _DSparkOptions(ModelDecodingConfig):
    decoding_type: Literal["DSpark"] = "DSpark"


class ResolvedDSparkConfig(_DSparkOptions):
    """A `DSparkDecodingConfig`, settled against a checkpoint. `DSparkWorker` takes this."""

    max_draft_len: DraftLen
    max_total_draft_tokens: int


class DSparkDecodingConfig(_DSparkOptions):
    """Drafts a block in one pass, with a DSpark or DFlash checkpoint as `speculative_model`."""

    def resolve(self, block_drafts: int) -> ResolvedDSparkConfig:
        """Settles the draft length for a checkpoint whose block predicts that many tokens."""
        depth = self._depth_or(block_drafts)
        if depth > block_drafts:
            raise ValueError(
                f"max_draft_len={depth}, but the checkpoint's block predicts {block_drafts} tokens"
            )
        return ResolvedDSparkConfig(**self._settle_shape(depth))


def load_decoding_config(path: str | PathLike[str]) -> DecodingConfig:
    """Reads a YAML or JSON config of any `decoding_type`."""
    types: dict[str, type[DecodingConfig]] = {
        "MTP": MTPDecodingConfig,
        "DSpark": DSparkDecodingConfig,
        "NGram": NGramDecodingConfig,
    }
    options = read_options(path)
    name = options.get("decoding_type")
    if not isinstance(name, str) or name not in types:
        raise ValueError(f"{path}: decoding_type is {name!r}, not one of {', '.join(types)}")
    return types[name].model_validate(options)
