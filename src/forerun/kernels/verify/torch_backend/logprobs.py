"""The log-probabilities of emitted tokens and of the best ones, from the raw logits."""

import math

import torch

from forerun.kernels.verify.torch_backend.requests import Requests, Step
from forerun.kernels.verify.torch_backend.truncation import sort_keys
from forerun.kernels.verify.types import VerifyOutput


def write_logprobs(requests: Requests, step: Step, out: VerifyOutput, chunk: slice) -> None:
    """Fills the `chunk` rows of the three log-probability fields of `out`."""
    assert out.logprobs is not None
    assert out.top_logprobs is not None
    assert out.top_tokens is not None
    out.logprobs[chunk] = 0
    out.top_logprobs[chunk] = -math.inf
    out.top_tokens[chunk] = -1
    count = min(out.top_tokens.shape[2], requests.vocab_size)
    # The stand-in token of a request in error has no probability.
    reported = step.last + ~step.error

    for depth in range(step.path.shape[1]):
        emits = depth < reported
        nodes = step.path[:, depth, None].clamp(min=0)
        logits = requests.rows(requests.problem.target_logits, nodes).float()
        logprobs = logits.log_softmax(1)
        own = logprobs.gather(1, step.tokens[:, depth, None].clamp(min=0))
        out.logprobs[chunk, depth] = own.where(emits, 0)[:, 0]
        if count:
            # The id in the low bits gives a tie to the lower id.
            order = torch.add(
                requests.arange(0, requests.vocab_size), sort_keys(logits), alpha=2**31
            )
            best = order.topk(count, largest=False).indices
            values = logprobs.gather(1, best).where(emits, -math.inf)
            out.top_logprobs[chunk, depth, :count] = values
            out.top_tokens[chunk, depth, :count] = best.where(values > -math.inf, -1)
