"""Which worker a config asks for."""

from collections.abc import Callable
from typing import TypeVar

from forerun.config import (
    DecodingConfig,
    NGramDecodingConfig,
    ResolvedDSparkConfig,
    ResolvedMTPConfig,
)
from forerun.workers.base import SpecWorkerBase
from forerun.workers.dspark import DSparkWorker
from forerun.workers.mtp_dynamic_tree import MTPEagleDynamicTreeWorker
from forerun.workers.mtp_eagle import MTPEagleWorker
from forerun.workers.mtp_vanilla import MTPWorker
from forerun.workers.ngram import NGramWorker
from forerun.workers.plain import PlainWorker

Worker = TypeVar("Worker", bound=SpecWorkerBase)

_MTP_WORKERS: dict[str, Callable[[ResolvedMTPConfig], SpecWorkerBase]] = {
    "eagle": MTPEagleWorker,
    "vanilla": MTPWorker,
    "dynamic_tree": MTPEagleDynamicTreeWorker,
}


def register_worker(config_type: type[DecodingConfig]) -> Callable[[type[Worker]], type[Worker]]:
    """A class decorator: `get_spec_worker`, and so `LLM`, will run this worker for such configs.

    The link is kept on the config's class, which must be your own subclass of `DecodingConfig`.
    """
    if config_type.__module__ == DecodingConfig.__module__:
        raise TypeError(f"{config_type.__name__} is Forerun's own: register a subclass of it")

    def link(worker_type: type[Worker]) -> type[Worker]:
        config_type.worker_type = worker_type
        return worker_type

    return link


def get_spec_worker(config: DecodingConfig | None) -> SpecWorkerBase:
    """The worker for a resolved config. None gives plain decoding."""
    match config:
        case None:
            return PlainWorker()
        case DecodingConfig(worker_type=worker_type) if worker_type is not None:
            return worker_type(config)
        case NGramDecodingConfig():
            return NGramWorker(config)
        case ResolvedMTPConfig():
            return _MTP_WORKERS[config.mode](config)
        case ResolvedDSparkConfig():
            return DSparkWorker(config)
    hint = ": call its resolve() first" if hasattr(config, "resolve") else ""
    raise TypeError(f"no worker takes a {type(config).__name__}{hint}")
