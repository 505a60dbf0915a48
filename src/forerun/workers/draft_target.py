"""A smaller model drafts. It reads tokens alone: cell i of its caches holds token i."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.config import DraftTargetDecodingConfig
from forerun.drafters import DraftModel
from forerun.host import Drafts, Phase, RowLayout, WorkerNeeds
from forerun.kernels.layout import offsets_of
from forerun.kernels.verify import DraftVocab
from forerun.workers.base import require_config
from forerun.workers.best_first import grow_best_first
from forerun.workers.drafting import DraftingWorker, DraftStep
from forerun.workers.mtp_dynamic_tree import TreeLevels
from forerun.workers.registry import DrafterLoader, register_worker

_PROMPT_PHASES = (Phase.CHUNK, Phase.LAST_CHUNK)


def _load(config: DraftTargetDecodingConfig, loader: DrafterLoader) -> DraftModel | None:
    drafter = loader.load(config.speculative_model, "DraftTarget")
    if drafter is not None and config.draft_precision == "auto":
        drafter.quantise()
    return drafter


@register_worker(DraftTargetDecodingConfig, load_drafter=_load)
class DraftTargetWorker(DraftingWorker):
    config: DraftTargetDecodingConfig

    def __init__(self, config: DraftTargetDecodingConfig) -> None:
        super().__init__(require_config(config, DraftTargetDecodingConfig))

    def needs(self, draft_model: DraftModel) -> WorkerNeeds:
        needs = super().needs(draft_model)
        # The newest token, a path of n-gram candidates, and the nodes of each further pass.
        nodes = (needs.max_depth - 1) * (1 + self.config.tree_width * needs.branches)
        return replace(
            needs,
            draft_caches=draft_model.num_caches,
            lookahead_cells=1 + nodes,
            prefix_lookahead=0,
            takes_prices=needs.branches,
        )

    def draft_vocab(self, drafter: DraftModel) -> DraftVocab | None:
        return drafter.subset

    def draft(self, step: DraftStep, drafter: DraftModel) -> Drafts | None:
        rows, ends = unseen_rows(step), step.accepted.ends
        if step.draft_len and step.spec.prices is not None:
            return grow_best_first(step, drafter, rows.starts)
        step.attn.layout = rows
        tokens = step.spec.requests.tokens[step.slots[rows.requests], rows.cells]
        logit_rows = rows.last_rows if step.draft_len else rows.last_rows[:0]
        logits = drafter(tokens, rows.cells, step.attn, logit_rows)
        if not step.draft_len:
            return None
        drafts = (_tree if self.config.use_dynamic_tree else _chain)(step, drafter, logits)
        is_past_context = (ends + step.draft_len > drafter.max_positions)[:, None]
        return replace(drafts, tokens=drafts.tokens.masked_fill(is_past_context, -1))


def _chain(step: DraftStep, drafter: DraftModel, logits: Tensor) -> Drafts:
    chain, rows = step.chain(), torch.arange(len(logits), device=logits.device)
    tokens = chain.draw(logits)
    for depth in range(1, step.draft_len):
        positions = step.accepted.ends + depth
        step.attn.layout = RowLayout.uniform(step.slots, positions, 1)
        tokens = chain.draw(drafter(tokens, positions, step.attn, rows))
    drafts = chain.drafts()
    assert drafts is not None
    return drafts


def _tree(step: DraftStep, drafter: DraftModel, logits: Tensor) -> Drafts:
    levels = TreeLevels(step, step.accepted.ends + 1)

    def expand(tokens: Tensor, sources: Tensor) -> Tensor:
        rows = torch.arange(tokens.numel(), device=tokens.device)
        logits = drafter(tokens.flatten(), levels.descend(sources), step.attn, rows)
        return logits.unflatten(0, tokens.shape)

    return step.tree(logits, expand)


def unseen_rows(step: DraftStep) -> RowLayout:
    """The tokens that the drafter's caches lack, up to each request's newest."""
    spec, target = step.spec, step.spec.layout
    is_prompt = (spec.phases == Phase.CHUNK.value) | (spec.phases == Phase.LAST_CHUNK.value)
    # The token that a decode step begins with was the newest of the step before.
    starts = torch.where(is_prompt, target.starts, target.starts + 1 - spec.backlogs)
    starts = torch.maximum(starts, spec.requests.shared_cells[spec.slots])
    longest_path = spec.requests.needs.max_depth + 1
    limits = tuple(
        work.num_rows + 1
        if work.phase in _PROMPT_PHASES
        else work.backlog + min(work.num_rows, longest_path)
        for work in spec.work
    )
    beyond_target = sum(work.backlog + (work.phase in _PROMPT_PHASES) for work in spec.work)
    num_rows = min(sum(limits), target.num_rows + beyond_target)
    offsets = offsets_of(step.accepted.ends + 1 - starts)
    return RowLayout(spec.slots, offsets, starts, limits, num_rows)
