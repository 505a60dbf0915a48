"""From a user's config to a worker and its draft model."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.initialization import no_init_weights

from forerun.checkpoints.distilled import FORMAT_KEY, load_distilled
from forerun.checkpoints.dspark import is_dspark, load_dspark
from forerun.checkpoints.families import family_of
from forerun.checkpoints.mtp import MTPCheckpoint, load_mtp
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import read_json, read_tensors
from forerun.config import (
    DecodingConfig,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    load_decoding_config,
)
from forerun.drafters import DSparkDrafter, MTPDrafter
from forerun.models.fusion import speed_up
from forerun.workers import SpecWorkerBase, get_spec_worker, load_draft_model

DEFAULT_EAGLE_DRAFTS = 3


def load_drafter(source: str, target: Target) -> MTPDrafter | DSparkDrafter:
    """Loads the drafter in a folder or a hub repository, whatever its layout."""
    config = read_json(source)
    with no_init_weights():
        if FORMAT_KEY in config:
            drafter = load_distilled(source, config, target)
        elif is_dspark(config):
            drafter = load_dspark(source, config, target)
        else:
            return load_mtp(source, target)
    speed_up(drafter.eval().requires_grad_(False))
    return drafter


class CheckpointLoader:
    """The engine's `DrafterLoader`."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def read(self, source: str) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        return read_json(source), read_tensors(source)

    def load(self, source: str | None, decoding_type: str | None = None) -> Any:
        if source is None:
            own = _own_layers(self._target) if decoding_type in (None, "MTP") else None
            return own.load() if own and (own.num_modules or own.declared) else None
        drafter = load_drafter(source, self._target)
        kind = "MTP" if isinstance(drafter, MTPDrafter) else "DSpark"
        if decoding_type not in (None, kind):
            raise ValueError(f"{source} is a drafter for {kind}, which {decoding_type} can't run")
        return drafter


def load_speculation(
    target: Target, config: DecodingConfig | Mapping[str, Any] | None, draft_model: Any = None
) -> tuple[SpecWorkerBase, Any]:
    """The worker that `config` asks for, and `draft_model` or else the one that it names."""
    if isinstance(config, Mapping):
        config = load_decoding_config(config)
    if draft_model is None:
        draft_model = load_draft_model(config, CheckpointLoader(target))
    return get_spec_worker(config and config.resolve_for(draft_model)), draft_model


def default_config(target: Target, drafter: str | None = None) -> DecodingConfig:
    """How to speculate for a user who names at most a drafter's folder or hub id."""
    if drafter is None:
        own = _own_layers(target)
        if own and own.num_modules:
            return _mtp_config(None, own.num_modules)
        # Fine-tuning often drops the MTP tensors, and leaves their number in the config.
        if own and (fault := own.disagreement()):
            warnings.warn(f"{fault}: drafting with n-grams", stacklevel=2)
        return NGramDecodingConfig()
    config = read_json(drafter)
    if config.get("method") == "dspark" or is_dspark(config):
        return DSparkDecodingConfig(speculative_model=drafter)
    if FORMAT_KEY in config:
        return _mtp_config(drafter, config.get("num_nextn_predict_layers", 1))
    return _mtp_config(drafter, MTPCheckpoint(drafter, target).num_modules)


def _mtp_config(drafter: str | None, layers: int) -> MTPDecodingConfig:
    depth = DEFAULT_EAGLE_DRAFTS if layers == 1 else None
    return MTPDecodingConfig(speculative_model=drafter, max_draft_len=depth)


def _own_layers(target: Target) -> MTPCheckpoint | None:
    """What the target's own checkpoint holds, if it has one and is of a family with MTP layers."""
    if target.source and family_of(target.config.model_type):
        return MTPCheckpoint(target.source, target)
    return None
