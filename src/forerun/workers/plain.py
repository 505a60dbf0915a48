"""Plain decoding: a step with no drafts."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from forerun.config import DecodingConfig
from forerun.host import AttentionMetadata, SpecMetadata, WorkerNeeds, WorkerOutput
from forerun.workers.base import SpecWorkerBase
from forerun.workers.step import accept, commit


class PlainWorker(SpecWorkerBase):
    """Draws one token per step, so that a host needs no second path for plain decoding."""

    def __init__(self, config: DecodingConfig | None = None) -> None:
        super().__init__(config or DecodingConfig())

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
        accepted = accept(self.config, logits, spec_metadata)
        return commit(accepted, None, attn_metadata, spec_metadata)
