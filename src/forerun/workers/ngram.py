"""Prompt lookup: draft what followed the latest tokens the last time that they occurred."""

from dataclasses import replace
from typing import Any

import torch

from forerun.config import NGramDecodingConfig
from forerun.host import Drafts, WorkerNeeds
from forerun.kernels.ngram import ngram_lookup
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.registry import register_worker
from forerun.workers.rows import newest_tokens

# After a match of n tokens, the next is taken to be right with chance n / (n + this).
EVEN_ODDS_MATCH = 2.5


@register_worker(NGramDecodingConfig)
class NGramWorker(DraftingWorker):
    """Drafts from the request's own text. It takes no `draft_model`."""

    config: NGramDecodingConfig

    def __init__(self, config: NGramDecodingConfig) -> None:
        super().__init__(require_config(config, NGramDecodingConfig))

    def needs(self, draft_model: Any) -> WorkerNeeds:
        return replace(super().needs(draft_model), prefix_lookahead=0)

    def draft(self, step: DraftStep, drafter: None) -> Drafts | None:
        if not step.draft_len:
            return None
        history, lengths = step.spec.history, step.accepted.ends + 1
        suffix = newest_tokens(step.accepted, step.spec, self.config.max_matching_ngram_size)
        matched, successor = ngram_lookup(history, step.slots, lengths, suffix[:, None])
        depths = torch.arange(step.draft_len, device=history.device)
        # A continuation that reaches the end of the text repeats from its own start.
        places = successor + depths % (lengths[:, None] - successor)
        tokens = history[step.slots[:, None], places].masked_fill(matched == 0, -1)
        run = matched + depths
        return Drafts.chain(tokens, run / (run + EVEN_ODDS_MATCH))
