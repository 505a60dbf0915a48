"""Loading a config's worker and drafter beside a target that another engine runs."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.checkpoints.drafter import CheckpointLoader
from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.outline import TargetOutline
from forerun.config import DecodingConfig
from forerun.host import WorkerNeeds
from forerun.workers import SpecWorkerBase, get_spec_worker, load_draft_model

Borrow = Callable[[], tuple[Tensor, Tensor]]
"""Gives the whole weights of the target's embedding and head."""


class HostedModel(NamedTuple):
    """The engine's target. `config` is transformers'."""

    path: str
    revision: str | None
    config: Any
    dtype: torch.dtype


class _Loader:
    """A `DrafterLoader` that asks nothing of the target until a drafter is wanted."""

    def __init__(self, model: HostedModel, borrow: Borrow) -> None:
        self._model, self._borrow = model, borrow

    @cached_property
    def _files(self) -> CheckpointLoader:
        source = Checkpoint(self._model.path, self._model.revision)
        return CheckpointLoader(TargetOutline(source, self._model.config, *self._borrow()))

    def read(self, source: str) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        return self._files.read(source)

    def load(self, source: str | None, decoding_type: str | None = None) -> Any:
        return self._files.load(source, decoding_type)


def load_worker(
    config: DecodingConfig, model: HostedModel, borrow: Borrow
) -> tuple[SpecWorkerBase, Any]:
    """The worker and its drafter."""
    drafter = load_draft_model(config, _Loader(model, borrow))
    return get_spec_worker(config.resolve_for(drafter)), drafter


def find_needs(config: DecodingConfig, model: HostedModel) -> WorkerNeeds:
    """They depend on the drafter, so it is loaded once on the CPU, on a target of zeros."""
    text = model.config.get_text_config()
    zeros = torch.zeros((), dtype=model.dtype).expand(text.vocab_size, text.hidden_size)
    # The engine's workers give any warning that is due, on the real target.
    with warnings.catch_warnings(action="ignore"):
        worker, drafter = load_worker(config, model, lambda: (zeros, zeros))
    return worker.needs(drafter)
