"""What a target keeps of a model that the caller loaded: the way to its weights and its files."""

import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from forerun.checkpoints.files import Checkpoint, Location
from forerun.checkpoints.tensors import read_tensors
from forerun.models.internals import uncompiled_name
from forerun.models.loaded import Outline
from forerun.models.quantised import is_dense, stored_parts


class Origin:
    """The caller's model, which this doesn't keep alive.

    Args:
        prefix: What its wrappers put before the names of its tensors.
        own: Our copy of it.

    Attributes:
        is_shared: Whether the copy runs on the model's own tensors, and not on converted ones.
    """

    def __init__(self, model: nn.Module, prefix: str, own: nn.Module) -> None:
        self.prefix, self._model = prefix, weakref.ref(model)
        self.is_shared = not _addresses(model).isdisjoint(_addresses(own))

    def note(self, model: nn.Module) -> None:
        """Takes the model as it is now for unchanged."""
        outline = Outline(model)
        self._facts, self._places = outline.facts, outline.places
        # The facts have only their ids, which nothing else must come to have.
        self._shared = outline.shared

    def change(self) -> str | None:
        """What has happened to the model that new values for our tensors can't make up for."""
        if (model := self._model()) is None:
            return None
        outline = Outline(model)
        if outline.facts != self._facts:
            return "its modules, hooks, adapters or config have changed"
        if self.is_shared and outline.places != self._places:
            return "its tensors were replaced or moved, and not changed in place"
        return None

    def unshared_tensors(self) -> dict[str, Tensor]:
        """The model's tensors as they are now, if we hold converted ones."""
        model = None if self.is_shared else self._model()
        tensors = {} if model is None else dict(model.named_buffers()) | model.state_dict()
        return {uncompiled_name(name): tensor for name, tensor in tensors.items()}


class LoadedCheckpoint(Checkpoint):
    """The files that a model was loaded from.

    transformers records neither the revision nor the cache. So without a `revision`, this is the
    cached commit that has the model's embedding.
    """

    _sample: Tensor
    _shape: torch.Size | None = None

    @classmethod
    def of_model(cls, model: Any, revision: str | None, cache_dir: Location | None) -> Self:
        self = cls(model.name_or_path, revision, cache_dir)
        embedding: Any = getattr(model.get_input_embeddings(), "weight", None)
        if is_dense(embedding) and not embedding.is_meta:
            self._sample, self._shape = _sample(embedding).to("cpu", copy=True), embedding.shape
        return self

    def _hub_folder(self) -> Path:
        if self.revision is not None:
            return super()._hub_folder()
        # Commits that differ only in other files, such as a README, share their weights' blobs.
        matches = {
            frozenset(file.resolve() for file in folder.glob("*.safetensors")): folder
            for folder in self.cached_commits()
            if self._is_loaded_from(folder)
        }
        if len(matches) > 1:
            commits = " or ".join(folder.name for folder in matches.values())
            raise ValueError(f"the model could be from commit {commits} of {self}: pass revision=")
        if matches:
            return matches.popitem()[1]
        folder = super()._hub_folder()
        warnings.warn(
            f"no commit of {self} in {self.cache_dir} has the loaded model's weights, so main's "
            "MTP layers will draft, and acceptance may drop. If you loaded it with revision= or "
            "cache_dir=, pass them here too.",
            stacklevel=2,
        )
        return folder

    def _is_loaded_from(self, folder: Path) -> bool:
        with suppress(FileNotFoundError):  # the cache may hold only part of a commit
            tensors = read_tensors(folder)
            for name in tensors:
                if "embed" in name and name.endswith(".weight"):
                    with suppress(FileNotFoundError):
                        stored = tensors[name]
                        if stored.shape == self._shape and torch.equal(
                            _sample(stored).to(self._sample.dtype), self._sample
                        ):
                            return True
        return False


def _sample(embedding: Tensor) -> Tensor:
    return embedding.detach()[:: len(embedding) // 64 + 1]


def _addresses(model: nn.Module) -> set[int]:
    return {
        part.data_ptr()
        for each in model.parameters()
        for part in stored_parts(each)
        if part.numel()
    }
