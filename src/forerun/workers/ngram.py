"""Drafting with no model: prompt lookup, and Token Recycling (Luo et al., 2024)."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forerun.config import NGramDecodingConfig
from forerun.host import Drafts, Phase, SpecMetadata, WorkerNeeds
from forerun.kernels.lookup import (
    CANDIDATES,
    ScoredRows,
    grow_ngram_tree,
    likeliest_tokens,
    pool_shape,
    recycle,
)
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.registry import register_worker

PRIVATE_BUCKETS = 2**12
PUBLIC_BUCKETS = 2**17


@register_worker(NGramDecodingConfig)
class NGramWorker(DraftingWorker):
    """Drafts from the request's text and the target's earlier logits. It takes no `draft_model`."""

    config: NGramDecodingConfig

    def __init__(self, config: NGramDecodingConfig) -> None:
        super().__init__(require_config(config, NGramDecodingConfig))

    def needs(self, draft_model: Any) -> WorkerNeeds:
        return replace(super().needs(draft_model), prefix_lookahead=0)

    def draft(self, step: DraftStep, drafter: None) -> Drafts | None:
        config, pools = self.config, self._pools(step.spec)
        if not step.draft_len:
            return None
        requests = pools, step.spec.history, step.slots, step.accepted.ends
        recycle(*requests, _scored_rows(step))
        tree = grow_ngram_tree(
            *requests,
            depth=step.draft_len,
            width=config.tree_width,
            size=min(config.max_drafts, step.draft_len * config.tree_width),
            longest_match=config.max_matching_ngram_size,
        )
        return Drafts(*tree)

    def _pools(self, spec: SpecMetadata) -> Tensor:
        """One pool for all, spread over the slots' rows; or each slot's, emptied for a request."""
        table = spec.requests
        if self.config.is_public_pool:
            shape = pool_shape(PUBLIC_BUCKETS)
            each = -(-math.prod(shape) // len(table.tokens))
            spread = table.buffer("public_pool", (each,), torch.int32)
            return spread.view(-1)[: math.prod(shape)].view(1, *shape)
        pools = table.buffer("private_pools", pool_shape(PRIVATE_BUCKETS), torch.int32)
        for work in spec.work:
            if work.phase == Phase.LAST_CHUNK:
                pools[work.slot].zero_()
        return pools


def _scored_rows(step: DraftStep) -> ScoredRows:
    drafts, offsets, accepted = step.spec.drafts, step.spec.logit_offsets[:-1], step.accepted
    path = accepted.verified.path
    if step.logits is not None:
        predicted = likeliest_tokens(step.logits)
    else:
        # All that is known of the target is what it emitted. A spare last row takes the padding.
        emitted = offsets.new_full((len(step.spec.logit_rows) + 1, CANDIDATES), -1)
        emitted[torch.where(path < 0, -1, offsets[:, None] + path), 0] = (
            accepted.verified.tokens.long()
        )
        predicted = emitted.clamp(min=0), (emitted >= 0).float()
    return ScoredRows(*predicted, offsets, drafts.tokens, drafts.parents, path, accepted.lengths)
