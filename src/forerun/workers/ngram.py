"""Prompt lookup: draft what followed the latest tokens the last time that they occurred."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forerun.config import NGramDecodingConfig
from forerun.host import AttentionMetadata, Drafts, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.kernels.ngram import ngram_lookup
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.step import Accepted, accept, commit

# After a match of n tokens, the next is taken to be right with chance n / (n + this).
EVEN_ODDS_MATCH = 2.5


class NGramWorker(SpecWorkerBase):
    """Drafts from the request's own text. It takes no `draft_model`."""

    config: NGramDecodingConfig

    def __init__(self, config: NGramDecodingConfig) -> None:
        super().__init__(require_config(config, NGramDecodingConfig))

    def needs(self, draft_model: Any) -> WorkerNeeds:
        return replace(super().needs(draft_model), prefix_lookahead=0)

    def _forward_impl(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        logits: Tensor,
        attn_metadata: AttentionMetadata,
        spec_metadata: SpecMetadata,
        draft_model: Any,
    ) -> WorkerOutput:
        step = spec_metadata
        accepted = accept(self.config, logits, step)
        if not step.draft_len:
            return commit(accepted, None, attn_metadata, step)

        with phase("draft"):
            lengths = accepted.ends + 1
            suffix = newest_tokens(accepted, step, self.config.max_matching_ngram_size)
            matched, successor = ngram_lookup(step.history, step.slots, lengths, suffix[:, None])
            indices = torch.arange(step.draft_len, device=logits.device)
            # A continuation that reaches the end of the text repeats from its own start.
            places = successor + indices % (lengths[:, None] - successor)
            tokens = step.history[step.slots[:, None], places].masked_fill(matched == 0, -1)
            run = matched + indices
            drafts = Drafts.chain(tokens, run / (run + EVEN_ODDS_MATCH))
        return commit(accepted, drafts, attn_metadata, step)


def newest_tokens(accepted: Accepted, step: SpecMetadata, count: int) -> Tensor:
    """[B, count], each request's last tokens, with -1 before the start of a short one."""
    places = accepted.ends[:, None] + torch.arange(1 - count, 1, device=step.slots.device)
    return step.history[step.slots[:, None], places.clamp(min=0)].masked_fill(places < 0, -1)
