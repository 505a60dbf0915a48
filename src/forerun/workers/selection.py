"""Which worker a config asks for."""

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

_MTP_WORKERS = {
    "eagle": MTPEagleWorker,
    "vanilla": MTPWorker,
    "dynamic_tree": MTPEagleDynamicTreeWorker,
}


def get_spec_worker(config: DecodingConfig | None) -> SpecWorkerBase:
    """The worker for a resolved config. None gives plain decoding."""
    match config:
        case None:
            return PlainWorker()
        case NGramDecodingConfig():
            return NGramWorker(config)
        case ResolvedMTPConfig():
            return _MTP_WORKERS[config.mode](config)
        case ResolvedDSparkConfig():
            return DSparkWorker(config)
    hint = ": call its resolve() first" if hasattr(config, "resolve") else ""
    raise TypeError(f"no worker takes a {type(config).__name__}{hint}")
