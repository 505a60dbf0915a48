"""How to speculate. Field names are TensorRT-LLM's, so that its YAML carries over."""

import json
from collections.abc import Callable, Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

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

from forerun.config.files import options_of

ConfigSource = str | PathLike[str] | Mapping[str, Any]

MAX_DRAFT_LEN = 64
MAX_TREE_DRAFTS = 255
MAX_TREE_WIDTH = 32
DEFAULT_TREE_DEPTH = 6
DEFAULT_TREE_WIDTH = 4
DEFAULT_TREE_DRAFTS = 15

DraftLen = Annotated[int, Field(ge=1, le=MAX_DRAFT_LEN)]


class Algorithm(NamedTuple):
    """What `register_worker` ties together."""

    decoding_type: str
    config_type: "type[DecodingConfig]"
    make_worker: Callable[[Any], Any]
    load_drafter: Callable[[Any, Any], Any]


class DecodingConfig(BaseModel):
    """The options that every worker has. A worker of your own can take this, or a subclass."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    algorithm: ClassVar[Algorithm | None] = None
    """Set by `register_worker`. A subclass has its parent's until it is registered itself."""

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

    @property
    def is_adaptive(self) -> bool:
        is_manual = self.draft_len_schedule is not None or self.max_concurrency is not None
        return self.adaptive_draft_len and not is_manual

    @property
    def max_depth(self) -> int:
        return self.max_draft_len or 0

    @property
    def max_drafts(self) -> int:
        """The most drafts of one request in one step."""
        return self.max_depth

    @property
    def drafts_trees(self) -> bool:
        return False

    def resolve_for(self, drafter: Any) -> Self:
        """A copy of this class, with all that depends on the drafter settled."""
        return self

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
    def from_file(cls, path: ConfigSource) -> Self:
        """Reads YAML or JSON. The options may stand alone, or under `speculative_config`."""
        options = options_of(path)
        if cls.algorithm and options.get("decoding_type") == cls.algorithm.decoding_type:
            del options["decoding_type"]
        return cls.model_validate(options)

    def to_file(self, path: str | PathLike[str]) -> None:
        """Writes JSON if the name ends in `.json`, and otherwise YAML."""
        name = {"decoding_type": self.algorithm.decoding_type} if self.algorithm else {}
        if Path(path).suffix.lower() == ".json":
            text = json.dumps(self.model_dump(mode="json") | name, indent=2, ensure_ascii=False)
        else:
            import yaml

            text = yaml.safe_dump(self.model_dump() | name, sort_keys=False, allow_unicode=True)
        Path(path).write_text(text, encoding="utf-8")


class TreeDecodingConfig(DecodingConfig):
    """The options of workers that can draft trees."""

    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: Annotated[int, Field(ge=1, le=MAX_TREE_WIDTH)] | None = None
    """How many nodes are expanded at each depth, and how many children each gets."""
    max_total_draft_tokens: Annotated[int, Field(ge=1, le=MAX_TREE_DRAFTS)] | None = None
    """How many of a tree's nodes are verified."""

    @property
    def max_drafts(self) -> int:
        return self.max_total_draft_tokens or self.max_depth

    @property
    def drafts_trees(self) -> bool:
        return self.use_dynamic_tree

    @property
    def tree_width(self) -> int:
        return self.dynamic_tree_max_topK or DEFAULT_TREE_WIDTH

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.use_dynamic_tree:
            if self.use_block_verification:
                raise ValueError("use_block_verification is for chains, not use_dynamic_tree")
            if self.max_draft_len is not None:
                self._tree_shape(self.max_draft_len)
        elif self.dynamic_tree_max_topK is not None:
            raise ValueError("dynamic_tree_max_topK needs use_dynamic_tree")
        elif self.max_total_draft_tokens not in (None, self.max_draft_len):
            raise ValueError(
                "max_total_draft_tokens differs from max_draft_len, which needs use_dynamic_tree"
            )
        return self

    def depth_or(self, default: int) -> int:
        """`max_draft_len`, or else `default` as far as the tree's size allows."""
        return self.max_draft_len or min(default, self.max_total_draft_tokens or default)

    def with_depth(self, depth: int) -> Self:
        """A copy of this class, with the depth, width and size of the drafts filled in."""
        settled: dict[str, Any] = {"max_draft_len": depth, "max_total_draft_tokens": depth}
        if self.use_dynamic_tree:
            settled |= self._tree_shape(depth)
        if self.draft_len_schedule and self.max_draft_len:
            schedule = self.draft_len_schedule.items()
            settled["draft_len_schedule"] = {size: min(length, depth) for size, length in schedule}
        copy = self.model_copy(update=settled)
        return copy._check_schedule()  # type: ignore[operator]

    def _tree_shape(self, depth: int) -> dict[str, int]:
        width = self.tree_width
        candidates = width + (depth - 1) * width**2
        size = self.max_total_draft_tokens or min(max(DEFAULT_TREE_DRAFTS, depth), candidates)
        if not depth <= size <= candidates:
            raise ValueError(
                f"a tree of max_draft_len={depth} and dynamic_tree_max_topK={width} has from "
                f"{depth} to {candidates} nodes, not max_total_draft_tokens={size}"
            )
        return {"dynamic_tree_max_topK": width, "max_total_draft_tokens": size}


class ModelDecodingConfig(TreeDecodingConfig):
    """The options of drafters that have weights."""

    speculative_model: str | None = Field(
        default=None, validation_alias=AliasChoices("speculative_model", "speculative_model_dir")
    )
    """The drafter's folder or hub id. By default, the target's own checkpoint."""
    use_ngram_grafts: bool = True
    """Let continuations from the request's own text compete for a tree's nodes."""

    @field_validator("speculative_model", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        return fspath(value) if isinstance(value, PathLike) else value

    def read_from(self, drafter: Any, attribute: str) -> Any:
        """What `resolve_for` needs of a drafter. One that lacks it is of another kind."""
        name = type(self).__name__
        if drafter is None:
            raise ValueError(f"{name} needs a speculative_model")
        if not hasattr(drafter, attribute):
            raise ValueError(f"the drafter is a {type(drafter).__name__}, which {name} can't run")
        return getattr(drafter, attribute)


def algorithms() -> dict[str, Algorithm]:
    """Every registered algorithm, by its `decoding_type`."""

    def registered(cls: type[DecodingConfig]) -> Iterator[Algorithm]:
        if cls.algorithm and cls.algorithm.config_type is cls:
            yield cls.algorithm
        for subclass in cls.__subclasses__():
            yield from registered(subclass)

    return {algorithm.decoding_type: algorithm for algorithm in registered(DecodingConfig)}


def load_decoding_config(path: ConfigSource) -> DecodingConfig:
    """Reads a config of any registered `decoding_type`: a YAML or JSON file, or a mapping."""
    options, known = options_of(path), algorithms()
    name = options.get("decoding_type")
    if not isinstance(name, str) or name not in known:
        where = "" if isinstance(path, Mapping) else f"{path}: "
        raise ValueError(f"{where}decoding_type is {name!r}, not one of {', '.join(sorted(known))}")
    return known[name].config_type.from_file(options)
