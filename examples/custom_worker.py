"""A new algorithm: remember which token last followed each token, and chain those guesses."""

from typing import Any

import torch
from torch import Tensor

from forerun import LLM, DecodingConfig, SamplingParams, SpecWorkerBase, register_worker
from forerun.host import AttentionMetadata, Drafts, SpecMetadata, WorkerOutput
from forerun.workers import accept, commit


class SuccessorConfig(DecodingConfig):
    max_draft_len: int = 3


@register_worker(SuccessorConfig)
class SuccessorWorker(SpecWorkerBase):
    def _forward_impl(
        self, input_ids: Tensor, position_ids: Tensor, hidden_states: Tensor, logits: Tensor,
        attn_metadata: AttentionMetadata, spec_metadata: SpecMetadata, draft_model: Any,
    ) -> WorkerOutput:  # fmt: skip
        accepted = accept(self.config, logits, spec_metadata)
        history = spec_metadata.history[spec_metadata.slots]
        places = torch.arange(history.shape[1], device=history.device)
        chain = [accepted.newest[:, None]]
        for _ in range(spec_metadata.draft_len):
            seen = (history == chain[-1]) & (places < accepted.ends[:, None])
            after = (seen * (places + 1)).amax(1, keepdim=True)
            chain.append(history.gather(1, after).masked_fill(after == 0, -1))
        drafts = Drafts.chain(torch.cat(chain, dim=1)[:, 1:])
        return commit(accepted, drafts, attn_metadata, spec_metadata)


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", SuccessorConfig(), max_batch_size=1)
    [result] = llm.generate(
        "red, green, blue, red, green,", SamplingParams(temperature=0, max_tokens=24)
    )
    print(f"{result.text!r}: {result.stats.tokens_per_step:.2f} tokens per step")
