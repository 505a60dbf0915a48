"""The frame of a step: verify, draft, commit. A drafting worker supplies only the middle."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from forerun.config import TreeDecodingConfig
from forerun.host import AttentionMetadata, Drafts, SpecMetadata, WorkerOutput
from forerun.kernels.verify import DraftVocab
from forerun.workers.base import SpecWorkerBase, phase
from forerun.workers.chain import ChainBuilder
from forerun.workers.rows import KeptRows, defer, kept_rows
from forerun.workers.step import Accepted, accept, commit
from forerun.workers.tree import Expand, grow_priced_tree, grow_tree


@dataclass(frozen=True, eq=False)
class DraftStep:
    """A step that has been verified, and is now to be drafted for.

    Attributes:
        hidden_states, logits: The target's, as `SpecWorkerBase.forward` was given them.
        vocab: The target ids of the columns of the drafter's logits, if they are a subset.
    """

    config: Any
    spec: SpecMetadata
    accepted: Accepted
    hidden_states: Tensor
    logits: Tensor | None
    attn: AttentionMetadata
    vocab: DraftVocab | None
    state: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def draft_len(self) -> int:
        """How deep to draft. At 0, a worker only keeps its caches up to date."""
        return self.spec.draft_len

    @property
    def slots(self) -> Tensor:
        """[B]"""
        return self.spec.slots

    def kept_rows(self, window: Tensor | None = None) -> KeptRows:
        """The target's rows that the drafter has yet to see. Attention follows them from now."""
        rows = kept_rows(self.hidden_states, self.accepted, self.spec, window)
        self.attn.layout = rows.layout
        return rows

    def chain(self) -> ChainBuilder:
        return ChainBuilder(self.config, self.accepted, self.spec, self.vocab)

    def tree(self, root_logits: Tensor, expand: Expand) -> Drafts:
        """Grows a tree from the logits [B, draft vocabulary] of the token after the newest."""
        assert isinstance(self.config, TreeDecodingConfig)
        grow = grow_tree if self.spec.prices is None else grow_priced_tree
        return grow(self.config, self.accepted, self.spec, self.vocab, root_logits, expand)

    def remember(self, buffer: Tensor, rows: Tensor) -> None:
        """Writes `rows` [B, ...] to a `RequestTable.buffer`, once the step can no longer fail."""
        self.state.append((buffer, rows))


class DraftingWorker(SpecWorkerBase):
    """A worker that only has to say how it drafts."""

    @abstractmethod
    def draft(self, step: DraftStep, drafter: Any) -> Drafts | None:
        """The drafts for the next step. It must read nothing back from the device."""

    def draft_vocab(self, drafter: Any) -> DraftVocab | None:
        return drafter.vocabulary.subset if hasattr(drafter, "vocabulary") else None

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
        spec, vocab = spec_metadata, self.draft_vocab(draft_model)
        accepted = accept(self.config, logits, spec, vocab)
        if spec.defers and spec.requests.needs.draft_caches:
            return defer(hidden_states, accepted, attn_metadata, spec)
        step = DraftStep(self.config, spec, accepted, hidden_states, logits, attn_metadata, vocab)
        with phase("draft"):
            drafts = self.draft(step, draft_model)
        return commit(accepted, drafts, attn_metadata, spec, step.state)
