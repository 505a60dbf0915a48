"""From a user's config to a worker and its draft model."""

import warnings
from typing import Any

from transformers.initialization import no_init_weights

from forerun.checkpoints.distilled import FORMAT_KEY, load_distilled
from forerun.checkpoints.dspark import is_dspark, load_dspark
from forerun.checkpoints.families import family_of
from forerun.checkpoints.mtp import MTPCheckpoint, load_mtp
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import read_json
from forerun.config import (
    DecodingConfig,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
)
from forerun.drafters import DSparkDrafter, MTPDrafter
from forerun.models.fusion import speed_up
from forerun.workers import SpecWorkerBase, get_spec_worker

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


def load_speculation(
    target: Target, config: DecodingConfig | None, draft_model: Any = None
) -> tuple[SpecWorkerBase, Any]:
    """The worker that `config` asks for, and `draft_model` or else the one that it names."""
    if not isinstance(config, MTPDecodingConfig | DSparkDecodingConfig):
        return get_spec_worker(config), draft_model
    if draft_model is None and config.speculative_model is not None:
        draft_model = load_drafter(config.speculative_model, target)
    elif draft_model is None and isinstance(config, MTPDecodingConfig):
        own = _own_layers(target)
        draft_model = own.load() if own and (own.num_modules or own.declared) else None
    if isinstance(config, MTPDecodingConfig) and isinstance(draft_model, MTPDrafter | None):
        layers = 0 if draft_model is None else len(draft_model.layers)
        return get_spec_worker(config.resolve(layers)), draft_model
    if isinstance(config, DSparkDecodingConfig) and isinstance(draft_model, DSparkDrafter):
        return get_spec_worker(config.resolve(draft_model.block.num_drafts)), draft_model
    if draft_model is None:
        raise ValueError("DSparkDecodingConfig needs a speculative_model")
    raise ValueError(
        f"{config.speculative_model or 'draft_model'} is a {type(draft_model).__name__}, which "
        f"{type(config).__name__} can't run"
    )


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
