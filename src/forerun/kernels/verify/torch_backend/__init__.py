"""The PyTorch back end: the CPU's implementation, and the readable specification."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from forerun.kernels.verify.batch import Feature, SamplingBatch
from forerun.kernels.verify.noise import BLOCK
from forerun.kernels.verify.torch_backend import noise
from forerun.kernels.verify.torch_backend.distribution import Options, argmax, race, weigh_drafts
from forerun.kernels.verify.torch_backend.logprobs import write_logprobs
from forerun.kernels.verify.torch_backend.match import draw_ragged_chains, match_chains, match_trees
from forerun.kernels.verify.torch_backend.ratio import verify_by_ratios
from forerun.kernels.verify.torch_backend.requests import Requests, Step
from forerun.kernels.verify.types import DraftVocab, Problem, VerifyOutput

# Requests are taken a few at a time, so that the float32 temporaries stay in the CPU's cache.
CHUNK_LOGITS = 2**20
# Chains that fill less than this fraction of their longest's rows aren't padded to it.
RAGGED = 0.75


@torch.inference_mode()
def verify(problem: Problem, out: VerifyOutput) -> None:
    """Fills `out`."""
    batch, vocab_size = out.lengths.shape[0], problem.target_logits.shape[-1]
    rule: Callable[[Requests], Step] = match_chains
    rows_at_once = problem.max_depth + 1
    if problem.draft_logits is not None:
        rule = verify_by_ratios
    elif problem.parents is not None or problem.relaxed is not None:
        rule, rows_at_once = match_trees, 1
    elif problem.offsets is not None and len(problem.target_logits) < RAGGED * batch * rows_at_once:
        draws = draw_ragged_chains(problem, _chunks(len(problem.target_logits), vocab_size, 1))
        rule, rows_at_once = partial(match_chains, draws=draws), 1
    for chunk in _chunks(batch, vocab_size, rows_at_once):
        requests = Requests(problem, chunk)
        step = rule(requests)
        step.write(out, chunk)
        if out.logprobs is not None:
            write_logprobs(requests, step, out, chunk)


@torch.inference_mode()
def sample_drafts(
    logits: Tensor,
    params: SamplingBatch,
    positions: Tensor,
    stream: int,
    slots: Tensor | None,
    vocab: DraftVocab | None,
    out: Tensor,
) -> None:
    """Fills `out`, [B], with one draw from each row of `logits`, [B, Vd]."""
    vocab_size = logits.shape[1] if vocab is None else vocab.vocab_size
    for chunk in _chunks(len(logits), vocab_size, 1):
        if Feature.SAMPLING in params.features:
            options = Options.of(params, chunk if slots is None else slots[chunk])
            clocks = noise.clocks(options.key, positions[chunk, None], stream, vocab_size)
            weights, bad = weigh_drafts(logits[chunk], options, vocab)
            tokens = race(weights, clocks[:, 0], options.greedy)
        elif vocab is None:
            tokens, bad = argmax(logits[chunk])
        else:
            # The ids ascend, so an argmax needs no detour through the target's vocabulary.
            columns, bad = argmax(logits[chunk, : len(vocab.target_ids)])
            tokens = vocab.target_ids[columns]
        out[chunk] = tokens.masked_fill_(bad, 0)


def _chunks(batch: int, vocab_size: int, rows_per_request: int) -> list[slice]:
    size = max(1, CHUNK_LOGITS // (max(vocab_size, BLOCK) * rows_per_request))
    return [slice(start, min(start + size, batch)) for start in range(0, batch, size)]
