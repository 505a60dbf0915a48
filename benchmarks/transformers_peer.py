"""transformers' greedy `generate`, in each of its fast modes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel, StaticCache

Decoder = Callable[[list[int], int], list[int]]
"""Takes a prompt and the most new tokens, and returns those. It keeps nothing of the last call."""


def eager(model: PreTrainedModel, **options: Any) -> Decoder:
    """`options` go to `generate`."""

    def decode(prompt: list[int], max_tokens: int) -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            **options,
        )
        return output[0, len(prompt) :].tolist()

    return decode


def static(model: PreTrainedModel, cells: int, compilation: CompileConfig | None = None) -> Decoder:
    """One static cache serves every call, so that nothing is compiled or captured twice."""
    cache = StaticCache(config=model.config, max_cache_len=cells)
    options: dict[str, Any] = {"disable_compile": True}
    if compilation is not None:
        compilation._compile_all_devices = True  # or a CPU would stay eager
        options = {"compile_config": compilation}
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    options["cache" if is_renamed else "past_key_values"] = cache
    generate = eager(model, **options)

    def decode(prompt: list[int], max_tokens: int) -> list[int]:
        cache.reset()
        tokens = generate(prompt, max_tokens)
        # `generate` only warns if it decides against compiling.
        if compilation is not None and not hasattr(model, "_compiled_call"):
            raise RuntimeError("transformers didn't compile the model")
        return tokens

    return decode
