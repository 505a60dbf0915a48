"""SGLang's sampling options around our verifier.

SGLang's own stages apply penalties, grammars, biases and custom processors, and report logprobs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.config import SamplingParams
from forerun.host import Phase, SpecMetadata, WorkerOutput
from forerun.integrations.sglang import internals
from forerun.kernels.upload import upload


def params_of(asked: Any, vocab_size: int, fresh_seed: int) -> SamplingParams:
    """What is left of SGLang's `SamplingParams` for our verifier."""
    if asked.top_k == 1:
        return SamplingParams(temperature=0, seed=0)
    return SamplingParams(
        temperature=asked.temperature,
        top_k=asked.top_k if asked.top_k < vocab_size else 0,
        top_p=1 if _cuts_twice(asked, vocab_size) else asked.top_p,
        min_p=asked.min_p,
        seed=fresh_seed if asked.sampling_seed is None else asked.sampling_seed % 2**64,
    )


def _cuts_twice(asked: Any, vocab_size: int) -> bool:
    """SGLang's top-p is a share of the whole distribution, and ours of what top-k leaves."""
    return asked.top_p < 1 and 1 < asked.top_k < vocab_size


class StepSampling:
    """One step's way through SGLang's stages, which take the same number of rows per request."""

    def __init__(self, pipeline: Any, batch: Any, step: SpecMetadata, output: Any) -> None:
        self._batch, self._step, self._output = batch, step, output
        self._logits = output.next_token_logits
        self._stages: Any = None
        if batch.sampling_info.facts.edits_logits or batch.return_logprob:
            tree = _tree(step)
            children, siblings, tokens = (each.to(step.slots.device) for each in tree)
            rows = internals.VerifyRows(tokens, None, children, siblings, None, False)
            self._stages = pipeline.bind_verify(batch, rows)
            self._logits = self._edited(tree, rows.width)

    def logits(self) -> Tensor:
        """[R, V], for our verifier."""
        step, logits, info = self._step, self._logits, self._batch.sampling_info
        asked = [req.sampling_params for req in self._batch.reqs]
        cuts = [_cuts_twice(each, logits.shape[1]) for each in asked]
        if not any(cuts):
            return logits
        owners = step.layout.requests[step.logit_rows]
        probs = (logits / info.temperatures[owners]).softmax(1)
        best = probs.topk(max(each.top_k for each, cut in zip(asked, cuts, strict=True) if cut))[0]
        kept = (best.cumsum(1) - best <= info.top_ps[owners, None]).sum(1, keepdim=True)
        floors = best.gather(1, (kept - 1).clamp(min=0))
        floors *= upload(cuts, logits.device, torch.bool)[owners, None]
        return logits.masked_fill(probs < floors, -torch.inf)

    def commit(self, out: WorkerOutput) -> None:
        """Counts the new tokens for the penalties, and writes their logprobs to SGLang's output."""
        if self._stages is None:
            return
        tokens, output = out.new_tokens.clamp(min=0), self._output
        rows = self._step.logit_offsets[:-1, None] + out.path.clamp(min=0)
        if self._batch.return_logprob:
            output.next_token_logits = self._logits[rows.flatten()]
        places = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        accept = internals.TreeAccept(tokens.flatten(), out.new_tokens_lens, places)
        self._stages.commit(accept, logits_output=output)
        if self._batch.return_logprob and self._step.work[0].phase != Phase.DECODE:
            output.next_token_logprobs = output.next_token_logprobs[:, 0]

    def _edited(self, tree: tuple[Tensor, Tensor, Tensor], width: int) -> Tensor:
        step, logits = self._step, self._logits
        firsts, owners = step.logit_offsets[:-1], step.layout.requests[step.logit_rows]
        padded = firsts[:, None] + torch.arange(width, device=logits.device)
        self._output.next_token_logits = logits[padded.flatten().clamp(max=len(logits) - 1)]
        host_tree = internals.HostVerifyTree.from_host(*tree)
        edited, _ = self._stages.adjust(self._output, host_tree=host_tree, barrier=None)
        within = torch.arange(len(logits), device=logits.device) - firsts[owners]
        return edited[owners * width + within.clamp(max=width - 1)]


def _tree(step: SpecMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's first child, next sibling and token, [B, 1 + N] on the CPU. None is -1."""
    drafts = step.drafts.tokens.cpu()
    children = [[-1] * (1 + drafts.shape[1]) for _ in drafts]
    siblings = [list(row) for row in children]
    all_parents = step.drafts.parents.cpu().masked_fill(drafts < 0, -1).tolist()
    for first, after, parents in zip(children, siblings, all_parents, strict=True):
        for row, parent in reversed(list(enumerate(parents, 1))):
            if parent >= 0:
                after[row], first[parent] = first[parent], row
    # The stages never read the root's token.
    return torch.tensor(children), torch.tensor(siblings), F.pad(drafts.clamp(min=0), (1, 0))
