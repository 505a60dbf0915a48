"""From a user's config to a worker and its draft model."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from forerun.checkpoints.distilled import warn_if_retrained
from forerun.checkpoints.draft_model import load_small_model
from forerun.checkpoints.families import MTPFamily, family_of
from forerun.checkpoints.files import Checkpoint, read_json
from forerun.checkpoints.quantisation import stored_options, widen_drafter
from forerun.checkpoints.side_files import drafter_config
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import read_tensors, tensor_files
from forerun.config import DecodingConfig, DraftTargetDecodingConfig, load_decoding_config
from forerun.config.ngram import DEFAULT_NGRAM_TREE, NGramDecodingConfig
from forerun.drafters.formats import StoredDrafter, open_drafter
from forerun.drafters.formats.distilled import StoredDistilled
from forerun.drafters.formats.draft_model import StoredDraftModel
from forerun.drafters.formats.mtp import StoredMTP
from forerun.drafters.formats.streams import StoredStreams
from forerun.models.fusion import fuse_norms, speed_up
from forerun.models.parts import TransformersParts
from forerun.workers import SpecWorkerBase, get_spec_worker, load_draft_model


class CheckpointLoader:
    """The engine's `DrafterLoader`: from folders and hub repositories onto transformers' layers."""

    def __init__(self, target: Target) -> None:
        self._target, self._parts = target, TransformersParts(target)

    def read(self, source: str) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        files = self._files(source)
        return read_json(files), read_tensors(files)

    def load(self, source: str | None, decoding_type: str | None = None) -> Any:
        stored: StoredDrafter
        if source is not None:
            stored = self.open(source)
        else:
            own = self.open_own() if decoding_type in (None, "MTP", "DSpark") else None
            if own is None or not (own.num_modules or own.declared):
                return None
            stored = own
        if decoding_type not in (None, stored.decoding_type):
            raise ValueError(
                f"{stored.source} {'is' if source else 'has'} a drafter for "
                f"{stored.decoding_type}, which {decoding_type} can't run"
            )
        return self.build(stored)

    def open(self, source: str) -> StoredDrafter:
        files = self._files(source)
        names = tensor_files(files)
        return open_drafter(drafter_config(files, names), names, self._parts, files)

    def open_mtp(self, source: str, family: MTPFamily | None = None) -> StoredMTP:
        files = self._files(source)
        config, names = read_json(files), tensor_files(files)
        if family is None and StoredStreams.recognises(config, names):
            return StoredStreams(config, names, self._parts, files)
        return StoredMTP(config, names, self._parts, files, family)

    def open_own(self) -> StoredMTP | None:
        """What the target's own checkpoint holds, if it is of a family with MTP layers."""
        target = self._target
        has_family = target.source and family_of(target.config.model_type)
        return self.open_mtp(target.source) if has_family else None

    def build(self, stored: StoredDrafter) -> Any:
        target, source = self._target, stored.source
        if isinstance(stored, StoredDraftModel):
            return load_small_model(source, target)
        tensors = read_tensors(source, stored.names)
        options = stored_options(stored.config)
        if options or isinstance(stored, StoredMTP):
            tensors = widen_drafter(tensors, options, target.dtype, source)
        with no_init_weights():
            drafter = stored.build(tensors)
        if isinstance(stored, StoredDistilled):
            warn_if_retrained(stored.record.target, target, source)
        speed_up(drafter)
        fuse_norms(drafter)
        return drafter

    def _files(self, source: str) -> Checkpoint:
        """A name, pinned to one commit in the target's cache."""
        cache_dir = self._target.source.cache_dir
        return source if isinstance(source, Checkpoint) else Checkpoint(source, cache_dir=cache_dir)


def load_drafter(source: str, target: Target) -> Any:
    """Loads the drafter in a folder or a hub repository, whatever its layout."""
    return CheckpointLoader(target).load(source)


def load_speculation(
    target: Target, config: DecodingConfig | Mapping[str, Any] | None, draft_model: Any = None
) -> tuple[SpecWorkerBase, Any]:
    """The worker that `config` asks for, and `draft_model` or else the one that it names."""
    if isinstance(config, Mapping):
        config = load_decoding_config(config)
    if draft_model is None:
        draft_model = load_draft_model(config, CheckpointLoader(target))
    elif isinstance(config, DraftTargetDecodingConfig) and isinstance(draft_model, PreTrainedModel):
        draft_model = load_small_model(draft_model, target)
        if config.draft_precision == "auto":
            draft_model.quantise()
    return get_spec_worker(config and config.resolve_for(draft_model)), draft_model


def default_config(target: Target, drafter: str | None = None) -> DecodingConfig:
    """How to speculate for a user who names at most a drafter's folder or hub id."""
    loader = CheckpointLoader(target)
    stored: StoredDrafter
    if drafter is not None:
        stored = loader.open(drafter)
    elif (own := loader.open_own()) and own.num_modules:
        stored = own
    else:
        # Fine-tuning often drops the MTP tensors, and leaves their number in the config.
        if own and (fault := own.disagreement()):
            warnings.warn(f"{fault}: drafting with n-grams", stacklevel=2)
        return DEFAULT_NGRAM_TREE if target.takes_trees else NGramDecodingConfig()
    options = {"decoding_type": stored.decoding_type, "speculative_model": drafter}
    return load_decoding_config(options | dict(stored.options))
