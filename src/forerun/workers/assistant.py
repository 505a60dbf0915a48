"""Gemma 4's assistant: every draft step queries the target's cache from its last kept row."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import Gemma4AssistantDecodingConfig
from forerun.drafters.assistant import AssistantDrafter
from forerun.host import Drafts, Phase, RowLayout, TreeMask, WorkerNeeds
from forerun.workers.base import require_config
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.registry import register_worker, stored_drafter
from forerun.workers.tree import select


@register_worker(Gemma4AssistantDecodingConfig, load_drafter=stored_drafter("Gemma4Assistant"))
class Gemma4AssistantWorker(DraftingWorker):
    def __init__(self, config: Gemma4AssistantDecodingConfig) -> None:
        super().__init__(require_config(config, Gemma4AssistantDecodingConfig))

    def needs(self, draft_model: AssistantDrafter) -> WorkerNeeds:
        needs = super().needs(draft_model)
        return replace(needs, prefix_lookahead=0, takes_prices=needs.branches)

    def draft(self, step: DraftStep, drafter: AssistantDrafter) -> Drafts | None:
        if not step.draft_len:
            return None
        states = step.hidden_states[_follow_last_kept_rows(step)][:, None]
        positions, tokens = (step.accepted.ends - 1).clamp(min=0), step.accepted.newest[:, None]
        logits, states = drafter(tokens, states, positions, step.attn)

        # No node attends to another, so a tree needs no mask of its own.
        def expand(tokens: Tensor, sources: Tensor) -> Tensor:
            nonlocal states
            logits, states = drafter(tokens, select(states, sources), positions, step.attn)
            return logits

        if self.config.drafts_trees:
            return step.tree(logits[:, 0], expand)
        chain = step.chain()
        for depth in range(step.draft_len):
            tokens = chain.draw(logits[:, 0])[:, None]
            if depth + 1 < step.draft_len:
                logits, states = drafter(tokens, states, positions, step.attn)
        return chain.drafts()


def _follow_last_kept_rows(step: DraftStep) -> Tensor:
    """Makes attention see what each request's last kept row saw. Returns those rows [B].

    A tree's accepted cells still lie among the rejected ones, so the row keeps its mask.
    """
    target, indices, mask = step.spec.layout, (step.accepted.kept_rows - 1).clamp(min=0), None
    if target.tree is not None:
        path = step.accepted.verified.path
        on_path = path.gather(1, indices[:, None].clamp(max=path.shape[1] - 1))[:, 0]
        indices = torch.where(step.spec.phases == Phase.DECODE.value, on_path, indices)
    rows = target.offsets[:-1] + indices
    if target.tree is not None:
        mask = TreeMask(target.tree.starts, target.tree.ancestors[rows])
    step.attn.layout = RowLayout.uniform(step.slots, target.starts + indices, 1, mask)
    return rows
