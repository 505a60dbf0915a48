"""The base of every worker: whatever a subclass does, the host gets its metadata back."""

from abc import ABCMeta, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import nvtx
import torch
from torch import Tensor, nn

from forerun.config import DecodingConfig
from forerun.host import AttentionMetadata, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.workers.restore import SavedMetadata

_GUARDED = ("forward", "__call__")

Config = TypeVar("Config", bound=DecodingConfig)


def phase(name: str) -> AbstractContextManager[Any]:
    """An NVTX range, which marks a part of the step in a profiler's timeline."""
    return nullcontext() if torch.compiler.is_compiling() else nvtx.annotate(name, domain="forerun")


def require_config(config: Config, kind: type[Config], mode: str | None = None) -> Config:
    """Returns `config`, unless it is meant for another worker or hasn't been resolved."""
    if not isinstance(config, kind):
        raise TypeError(f"this worker takes a {kind.__name__}, not a {type(config).__name__}")
    actual = getattr(config, "mode", None)
    if not config.max_depth or (mode and not actual):
        raise TypeError(f"this {type(config).__name__} isn't settled: call its resolve() first")
    if mode and actual != mode:
        raise ValueError(f"this worker runs mode {mode!r}, not {actual!r}: use get_spec_worker")
    return config


def _displaced(cls: type, name: str) -> TypeError:
    return TypeError(
        f"{cls.__name__} must not replace `{name}`: SpecWorkerBase.forward is what restores the "
        "host's attention metadata. Implement `_forward_impl` instead."
    )


class _WorkerType(ABCMeta):
    def __init__(cls, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        *subclasses, base = (parent for parent in cls.__mro__ if isinstance(parent, _WorkerType))
        for name in _GUARDED if subclasses else ():
            entry_point = getattr(base, name)
            for parent in cls.__mro__[: cls.__mro__.index(base)]:
                if vars(parent).get(name, entry_point) is not entry_point:
                    raise _displaced(cls, name)
            # On the class itself, it comes before whatever a mixin gains later.
            super().__setattr__(name, entry_point)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name in _GUARDED:
            raise _displaced(cls, name)
        super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if name in _GUARDED:
            raise _displaced(cls, name)
        super().__delattr__(name)


class SpecWorkerBase(nn.Module, metaclass=_WorkerType):
    """Verifies one step's drafts and proposes the next. Subclasses implement `_forward_impl`.

    A worker holds no per-request state of its own: that lives in the host's `RequestTable`.
    """

    def __init__(self, config: DecodingConfig) -> None:
        super().__init__()
        self.config = config

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _GUARDED:
            raise _displaced(type(self), name)
        super().__setattr__(name, value)

    def needs(self, draft_model: Any) -> WorkerNeeds:
        """What the host must set aside. The default suits a drafter that needs no cache."""
        config = self.config
        markers = (config.begin_thinking_phase_token, config.end_thinking_phase_token)
        return WorkerNeeds(
            max_drafts=config.max_drafts,
            max_depth=config.max_depth,
            branches=config.drafts_trees,
            feature_layers=getattr(draft_model, "feature_layers", WorkerNeeds.feature_layers),
            thinking_tokens=markers if config.use_relaxed_acceptance_for_thinking else None,
        )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        logits: Tensor,
        attn_metadata: AttentionMetadata,
        spec_metadata: SpecMetadata,
        draft_model: Any,
    ) -> WorkerOutput:
        """Runs one step after the target's pass, and leaves `attn_metadata` as it found it.

        If it raises, the step can be repeated from the target's pass.

        Args:
            input_ids, position_ids: [T], what the target was given.
            hidden_states: [T, features], the target's states that `needs` names.
            logits: [R, V], the target's, at `spec_metadata.logit_rows`. A host that gives its own
                `spec_metadata.verdict` may pass None.
        """
        inputs = input_ids, position_ids, hidden_states, logits
        saved = SavedMetadata(attn_metadata)
        try:
            with phase("step"):
                return self._forward_impl(*inputs, attn_metadata, spec_metadata, draft_model)
        finally:
            saved.restore()

    @abstractmethod
    def _forward_impl(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        logits: Tensor,
        attn_metadata: AttentionMetadata,
        spec_metadata: SpecMetadata,
        draft_model: Any,
    ) -> WorkerOutput:
        """The algorithm: `accept`, draft, `commit`. It may change any of `spec_dec_fields`."""
