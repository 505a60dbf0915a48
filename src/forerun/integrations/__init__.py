"""Speculation inside other libraries."""

from typing import Any


def __getattr__(name: str) -> Any:
    # Every process of vLLM imports this package, and few of them want our engine.
    if name != "hf_generate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from forerun.integrations.hf import hf_generate

    return hf_generate
