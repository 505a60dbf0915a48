"""Forerun's workers inside SGLang, as its speculative algorithm FORERUN."""

import warnings
from typing import Any

from forerun.integrations.sglang import internals


def register() -> None:
    """SGLang calls this in each of its processes. It only makes the algorithm's name known."""
    try:
        algorithms = internals.SpeculativeAlgorithm
    except internals.UnsupportedSglang as error:
        # Those who don't ask for the algorithm must still be served.
        warnings.warn(str(error), stacklevel=1)
    else:
        algorithms.register("FORERUN", validate_server_args=_configure)(_worker_class)


def _configure(server_args: Any) -> None:
    from forerun.integrations.sglang.options import configure

    configure(server_args)


def _worker_class(server_args: Any) -> type:
    from forerun.integrations.sglang.worker import ForerunWorker

    return ForerunWorker
