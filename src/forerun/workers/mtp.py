"""MTP is one algorithm with three workers. A resolved config's mode says which."""

from forerun.config import MTPDecodingConfig
from forerun.workers.base import SpecWorkerBase
from forerun.workers.mtp_dynamic_tree import MTPEagleDynamicTreeWorker
from forerun.workers.mtp_eagle import MTPEagleWorker
from forerun.workers.mtp_vanilla import MTPWorker
from forerun.workers.registry import register_worker, stored_drafter


@register_worker(MTPDecodingConfig, load_drafter=stored_drafter("MTP"))
def mtp_worker(config: MTPDecodingConfig) -> SpecWorkerBase:
    if config.mode == "dynamic_tree":
        return MTPEagleDynamicTreeWorker(config)
    return MTPWorker(config) if config.mode == "vanilla" else MTPEagleWorker(config)
