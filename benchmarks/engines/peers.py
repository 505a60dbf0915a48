"""Each peer's modes, with the settings among which to find its fastest."""

from collections.abc import Collection
from functools import partial
from itertools import product
from pathlib import Path

import torch
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from transformers import CompileConfig, PreTrainedModel

from benchmarks import transformers_peer
from benchmarks.engines.llama_cpp_peer import LlamaCpp
from benchmarks.transformers_peer import Decoder

# Pairs of how many tokens to draft, and the longest n-gram to match.
LOOKUPS = list(product((3, 6, 10, 16), (2, 4)))

Modes = dict[str, dict[str, Decoder]]
"""By mode, and then by setting."""


def transformers_modes(model: PreTrainedModel, cells: int, compiles: bool) -> Modes:
    """Prompt lookup can't be combined with a static cache, and so not with compilation."""
    modes = {
        "plain": {
            "dynamic cache": transformers_peer.eager(model),
            "static cache": transformers_peer.static(model, cells),
        },
        "prompt lookup": {
            f"{drafts} drafts, {size}-grams": transformers_peer.eager(
                model, prompt_lookup_num_tokens=drafts, max_matching_ngram_size=size
            )
            for drafts, size in LOOKUPS
        },
    }
    if compiles:
        compiled = transformers_peer.static(model, cells, CompileConfig(mode="default"))
        modes["compiled"] = {"static cache": compiled}
    return modes


def llama_cpp_modes(gguf: Path, cells: int, stops: Collection[int]) -> Modes:
    engines = {
        f"flash attention {state}": LlamaCpp(gguf, cells, torch.get_num_threads(), flash, stops)
        for state, flash in [("off", False), ("on", True)]
    }
    return {
        "plain": {name: engine.decode for name, engine in engines.items()},
        "prompt lookup": {
            f"{name}, {drafts} drafts, {size}-grams": partial(
                engine.decode, lookup=LlamaPromptLookupDecoding(size, drafts)
            )
            for name, engine in engines.items()
            for drafts, size in LOOKUPS
        },
    }
