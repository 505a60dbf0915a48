"""A new algorithm: remember which token last followed each token, and chain those guesses."""

import torch

from forerun import LLM, DecodingConfig, DraftingWorker, SamplingParams, register_worker
from forerun.host import Drafts
from forerun.workers import DraftStep


class SuccessorConfig(DecodingConfig):
    max_draft_len: int = 3


@register_worker(SuccessorConfig)
class SuccessorWorker(DraftingWorker):
    def draft(self, step: DraftStep, drafter: None) -> Drafts:
        history = step.spec.history[step.slots]
        places = torch.arange(history.shape[1], device=history.device)
        chain = [step.accepted.newest[:, None]]
        for _ in range(step.draft_len):
            seen = (history == chain[-1]) & (places < step.accepted.ends[:, None])
            after = (seen * (places + 1)).amax(1, keepdim=True)
            chain.append(history.gather(1, after).masked_fill(after == 0, -1))
        return Drafts.chain(torch.cat(chain, dim=1)[:, 1:])


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", SuccessorConfig(), max_batch_size=1)
    [result] = llm.generate(
        "red, green, blue, red, green,", SamplingParams(temperature=0, max_tokens=24)
    )
    print(f"{result.text!r}: {result.stats.tokens_per_step:.2f} tokens per step")
