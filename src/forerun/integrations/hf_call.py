"""The arguments of `generate` that transformers doesn't hand to a custom loop.

It drops the `streamer`, the `tokenizer`, the `assistant_model` and `synced_gpus`, unremarked. They
are read from its own frames, which are found by their code, however many wrappers lie between.
"""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin


def generate_arguments(model: Any) -> dict[str, Any]:
    """The variables of the call to `model.generate` that is running."""
    arguments = _locals_of(GenerationMixin.generate)
    if arguments is None or arguments["self"] is not model:
        raise RuntimeError(
            "forerun.hf_generate's loop must be called by the model's `generate`, on the same "
            "thread: it can't otherwise tell whether there is a streamer"
        )
    return arguments


def hand_tokenizer_back() -> None:
    """For a loop to call while `generate` reads its signature, which must name `tokenizer`.

    By then `generate` has taken the tokenizer out of its keywords. It is about to keep only those
    keywords that the loop names, and would then find no tokenizer for its own `stop_strings`.
    """
    found = _locals_of(GenerationMixin._extract_generation_mode_kwargs)
    if found is not None and "tokenizer" in found["generation_mode_kwargs"]:
        found["kwargs"]["tokenizer"] = found["generation_mode_kwargs"]["tokenizer"]


def _locals_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    code, frame = inspect.unwrap(function).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else dict(frame.f_locals)
