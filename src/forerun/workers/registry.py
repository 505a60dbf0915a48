"""An algorithm is one registration: its name, its config, its worker and its drafter's loader."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from torch import Tensor

from forerun.config import DecodingConfig
from forerun.config.decoding import Algorithm, algorithms
from forerun.workers.base import SpecWorkerBase
from forerun.workers.plain import PlainWorker

MakeWorker = TypeVar("MakeWorker", bound=Callable[[Any], SpecWorkerBase])


class DrafterLoader(Protocol):
    """A host's way to the files of drafters."""

    def read(self, source: str) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        """The `config.json` and the tensors of a folder or a hub repository."""

    def load(self, source: str | None, decoding_type: str | None = None) -> Any:
        """The drafter stored there, in a format that Forerun knows, on the host's layers.

        Args:
            source: None is the target's own checkpoint, and gives None if that has no such drafter.
            decoding_type: Refuse a drafter for any other algorithm.
        """


LoadDrafter = Callable[[Any, DrafterLoader], Any]


def stored_drafter(decoding_type: str | None = None) -> LoadDrafter:
    """Loads a config's `speculative_model`, if it has that field."""

    def load(config: Any, loader: DrafterLoader) -> Any:
        if hasattr(config, "speculative_model"):
            return loader.load(config.speculative_model, decoding_type)
        return None

    return load


def register_worker(
    config_type: type[DecodingConfig], *, load_drafter: LoadDrafter | None = None
) -> Callable[[MakeWorker], MakeWorker]:
    """Decorates a worker's class, or a function from a resolved config to a worker.

    Config files name the algorithm by the `decoding_type` field that `config_type` itself
    declares, or else by the name of that class.

    Args:
        load_drafter: Makes the worker's `draft_model` from the config and a `DrafterLoader`. By
            default it is that of the parent's registration, or else `stored_drafter()`.
    """
    inherited, name = config_type.algorithm, _declared_name(config_type) or config_type.__name__
    load = load_drafter or (inherited.load_drafter if inherited else stored_drafter())
    owner = taken.config_type if (taken := algorithms().get(name)) else None
    # A module may register a name again, as a notebook's cells do.
    if owner and _declared_name(owner) and owner.__module__ != config_type.__module__:
        raise TypeError(f"{name} is {owner.__name__}'s decoding_type: give your subclass another")
    if config_type.__module__.startswith("forerun.") and (owner or not _declared_name(config_type)):
        raise TypeError(f"{config_type.__name__} is Forerun's own: register a subclass of it")

    def register(make_worker: MakeWorker) -> MakeWorker:
        config_type.algorithm = Algorithm(name, config_type, make_worker, load)
        return make_worker

    return register


def get_spec_worker(config: DecodingConfig | None) -> SpecWorkerBase:
    """The worker for a resolved config. None gives plain decoding."""
    return PlainWorker() if config is None else _algorithm_of(config).make_worker(config)


def load_draft_model(config: DecodingConfig | None, loader: DrafterLoader) -> Any:
    """What the config's worker drafts with, or None if it needs nothing."""
    return None if config is None else _algorithm_of(config).load_drafter(config, loader)


def _declared_name(config_type: type[DecodingConfig]) -> str | None:
    is_own = "decoding_type" in inspect.get_annotations(config_type)
    return config_type.model_fields["decoding_type"].default if is_own else None


def _algorithm_of(config: DecodingConfig) -> Algorithm:
    if (algorithm := getattr(config, "algorithm", None)) is None:
        raise TypeError(f"no worker is registered for a {type(config).__name__}")
    return algorithm
