"""Each peer's modes, with the settings among which to find its fastest."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from transformers import CompileConfig, PreTrainedModel

from benchmarks import transformers_peer
from benchmarks.engines.llama_cpp_peer import LlamaCpp
from benchmarks.transformers_peer import Decoder

LOOKUP_DRAFTS = (3, 6, 10, 16)
# The longest n-gram to match. Both peers' default of 2 is no faster.
NGRAM_SIZE = 4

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
            f"{drafts} drafts": transformers_peer.eager(
                model, prompt_lookup_num_tokens=drafts, max_matching_ngram_size=NGRAM_SIZE
            )
            for drafts in LOOKUP_DRAFTS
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
    # Over several rows, flash attention is always the faster.
    flashing = engines["flash attention on"].decode
    return {
        "plain": {name: engine.decode for name, engine in engines.items()},
        "prompt lookup": {
            f"{drafts} drafts": partial(
                flashing, lookup=LlamaPromptLookupDecoding(NGRAM_SIZE, drafts)
            )
            for drafts in LOOKUP_DRAFTS
        },
    }
