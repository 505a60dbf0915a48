"""Greedy decoding on llama.cpp's C interface.

`Llama.generate` would slow it: that builds a list of candidates for each token, and with a draft
model it computes and copies logits for the whole prompt. Here the logits are read in place.
"""

from collections.abc import Collection
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding


class LlamaCpp:
    def __init__(
        self, path: Path, cells: int, threads: int, flash_attention: bool, stops: Collection[int]
    ) -> None:
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=cells,
            n_batch=cells,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            no_perf=True,
            verbose=False,
        )
        self._memory = llama_cpp.llama_get_memory(self._llama.ctx)
        self._batch = llama_cpp.llama_batch_init(cells, 0, 1)
        self._vocab_size, self._stops = self._llama.n_vocab(), stops

    def decode(
        self, prompt: list[int], max_tokens: int, lookup: LlamaPromptLookupDecoding | None = None
    ) -> list[int]:
        tokens, cached, drafts = list(prompt), 0, []
        limit = len(prompt) + max_tokens
        while True:
            picks = self._run(tokens[cached:] + drafts, cached, scored=1 + len(drafts))
            for pick, draft in zip(picks, [*drafts, None], strict=True):
                tokens.append(pick)
                if pick in self._stops or len(tokens) == limit:
                    return tokens[len(prompt) :]
                if pick != draft:
                    break
            cached = len(tokens) - 1
            if lookup is not None:
                drafts = lookup(np.array(tokens, np.intc))[: limit - len(tokens) - 1].tolist()

    def _run(self, tokens: list[int], start: int, scored: int) -> list[int]:
        """Replaces the cache from `start` on. Returns the best tokens of the last `scored` rows."""
        llama_cpp.llama_memory_seq_rm(self._memory, 0, start, -1)
        batch = self._batch
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row] = token, start + row
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            batch.logits[row] = row >= len(tokens) - scored
        if status := llama_cpp.llama_decode(self._llama.ctx, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits(self._llama.ctx)
        return np.ctypeslib.as_array(logits, (scored, self._vocab_size)).argmax(1).tolist()
