"""Forerun's workers inside vLLM, as its speculative method "forerun"."""

import warnings

from forerun.integrations.vllm import internals


def register() -> None:
    """vLLM calls this in each of its processes. It only makes the method's name known."""
    try:
        register_method = internals.register_speculative_method
    except internals.UnsupportedVllm as error:
        # Those who don't ask for the method must still be served.
        warnings.warn(str(error), stacklevel=1)
    else:
        register_method("forerun", f"{__name__}.options.ForerunSpeculatorConfig")
