"""DSpark: the target's features become the drafter's cache, and one pass drafts a whole block."""

from dataclasses import replace

from torch import Tensor

from forerun.config import ResolvedDSparkConfig
from forerun.drafters import DSparkDrafter
from forerun.host import (
    AttentionMetadata,
    Drafts,
    RowLayout,
    SpecMetadata,
    WorkerNeeds,
    WorkerOutput,
)
from forerun.workers.base import SpecWorkerBase, phase, require_config
from forerun.workers.chain import ChainBuilder
from forerun.workers.rows import defer, kept_rows
from forerun.workers.step import Accepted, accept, commit
from forerun.workers.tree import grow_tree, select


class DSparkWorker(SpecWorkerBase):
    config: ResolvedDSparkConfig

    def __init__(self, config: ResolvedDSparkConfig) -> None:
        super().__init__(require_config(config, ResolvedDSparkConfig))

    def needs(self, draft_model: DSparkDrafter) -> WorkerNeeds:
        return replace(
            super().needs(draft_model),
            max_drafts=self.config.max_total_draft_tokens,
            branches=self.config.use_dynamic_tree,
            feature_layers=draft_model.feature_layers,
            draft_caches=len(draft_model.layers),
            lookahead_cells=draft_model.block.size,
            prefix_lookahead=0,
        )

    def _forward_impl(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        hidden_states: Tensor,
        logits: Tensor,
        attn_metadata: AttentionMetadata,
        spec_metadata: SpecMetadata,
        draft_model: DSparkDrafter,
    ) -> WorkerOutput:
        step = spec_metadata
        accepted = accept(self.config, logits, step, draft_model.vocabulary.subset)
        if step.defers:
            return defer(hidden_states, accepted, attn_metadata, step)

        with phase("draft"):
            rows = kept_rows(hidden_states, accepted, step)
            attn_metadata.layout = rows.layout
            context = draft_model.store_context(rows.hidden, rows.layout.cells, attn_metadata)
            drafts = None
            if step.draft_len:
                # The block's cells are overwritten by the next step's context.
                layout = RowLayout.uniform(step.slots, accepted.ends, draft_model.block.size)
                attn_metadata.layout = layout
                newest_context = context[rows.layout.last_rows]
                # Every row sees the whole block, so a shorter draft is cut only afterwards.
                block = draft_model(accepted.newest, newest_context, layout.cells, attn_metadata)
                draft = self._tree if self.config.use_dynamic_tree else self._chain
                drafts = draft(draft_model, block[:, : step.draft_len], accepted, step)
        return commit(accepted, drafts, attn_metadata, step)

    def _chain(
        self, drafter: DSparkDrafter, block: Tensor, accepted: Accepted, step: SpecMetadata
    ) -> Drafts | None:
        """Draws left to right from `block` [B, draft_len, hidden size]."""
        chain = ChainBuilder(self.config, accepted, step, drafter.vocabulary.subset)
        unbiased = drafter.unbiased(block)
        tokens, state = accepted.newest, drafter.first_state(block[:, 0])
        for depth in range(step.draft_len):
            markov = drafter.follow(tokens, block[:, depth], state)
            confidence, state = drafter.confidence(markov, depth), markov.state
            tokens = chain.draw(drafter.logits(unbiased[:, depth], markov), confidence)
        return chain.drafts()

    def _tree(
        self, drafter: DSparkDrafter, block: Tensor, accepted: Accepted, step: SpecMetadata
    ) -> Drafts:
        """Nodes of one depth share that row of the block, and differ in their Markov bias."""
        levels = zip(block.split(1, 1), drafter.unbiased(block).split(1, 1), strict=True)
        states = drafter.first_state(block[:, :1])

        def expand(tokens: Tensor, sources: Tensor) -> Tensor:
            nonlocal states
            hidden, unbiased = next(levels)
            hidden = hidden.expand(-1, tokens.shape[1], -1)
            markov = drafter.follow(tokens, hidden, select(states, sources))
            states = markov.state
            return drafter.logits(unbiased, markov)

        anchors = accepted.newest[:, None]
        root_logits = expand(anchors, anchors * 0)[:, 0]
        return grow_tree(
            self.config, accepted, step, drafter.vocabulary.subset, root_logits, expand
        )
