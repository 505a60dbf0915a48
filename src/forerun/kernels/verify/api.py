"""The two launchers."""

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.verify import checks, torch_backend
from forerun.kernels.verify.batch import Feature, SamplingBatch
from forerun.kernels.verify.history import TokenCounts
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.types import (
    MAX_DRAFTS,
    DraftVocab,
    Method,
    Problem,
    RelaxedAcceptance,
    VerifyOutput,
)


def verify(
    target_logits: Tensor,
    draft_tokens: Tensor,
    params: SamplingBatch,
    positions: Tensor,
    parents: Tensor | None = None,
    draft_logits: Tensor | None = None,
    method: Method = "match",
    *,
    slots: Tensor | None = None,
    offsets: Tensor | None = None,
    history: TokenCounts | None = None,
    bitmask: Tensor | None = None,
    draft_vocab: DraftVocab | None = None,
    relaxed: RelaxedAcceptance | None = None,
    thinking: Tensor | None = None,
    forced_acceptance: float | None = None,
    max_depth: int | None = None,
    out: VerifyOutput | None = None,
) -> VerifyOutput:
    """Decides which drafts to keep, and draws the token after them.

    No input is modified and nothing is read back to the CPU. Index tensors are int32 or int64.

    Args:
        target_logits: [B, N+1, V], raw. Row 0 is the root, and draft `j` has row `j + 1`.
            With `offsets`, [rows, V].
        draft_tokens: [B, N], target ids; -1 is no draft. N may be 0.
        params: the requests' sampling options.
        positions: [B], the index in its sequence of the first token to be emitted.
        parents: [B, N], the row that each draft follows, which precedes its own. None is a chain.
        draft_logits: [B, N, Vd], raw: `sample_drafts` drew draft `j` from row `j`. None says
            that the drafts were picked deterministically. `match` has no need of them.
        method: `match` gives the tokens of plain decoding; `rejection` and `block`, which take
            `draft_logits` for chains only, give its distribution.
        slots: [B], each request's slot in `params` and `history`. None is 0..B-1.
        offsets: [B+1]. Request `b` has rows `offsets[b]:offsets[b + 1]`: a root and its drafts.
        history: the tokens before this step, for the penalties.
        bitmask: int32, shaped as `target_logits` but with ceil(V / 32) columns. Token `t` is
            allowed if bit `t % 32` of word `t // 32` is set.
        draft_vocab: the target ids of the columns of `draft_logits`. None is 0..Vd-1.
        relaxed: a lossy rule for requests that are thinking.
        thinking: [B] bool, the state before this step. Goes with `relaxed`.
        forced_acceptance: for benchmarks: accept this many drafts on average, right or wrong.
        max_depth: accept at most this many drafts. Giving a tree's depth saves work.
        out: buffers to fill, from `VerifyOutput.empty`.
    """
    problem = Problem(
        target_logits,
        draft_tokens,
        params,
        positions,
        parents,
        draft_logits,
        method,
        slots,
        offsets,
        None if history is None else history.counts,
        bitmask,
        draft_vocab,
        relaxed,
        thinking,
        forced_acceptance,
        MAX_DRAFTS if max_depth is None else max_depth,
    )
    checks.check_problem(problem)
    batch, num_drafts = draft_tokens.shape
    if out is None:
        out = VerifyOutput.empty(batch, num_drafts, params, thinking=relaxed is not None)
    else:
        checks.check_output(out, problem)

    problem.max_depth = min(problem.max_depth, num_drafts)
    # Greedy requests and point-mass drafts reduce both ratio tests to drawing and comparing.
    if method == "match" or problem.max_depth == 0 or Feature.SAMPLING not in params.features:
        problem.draft_logits = None
    if batch:
        backend.choose(torch_backend, target_logits).verify(problem, out)
    return out


def sample_drafts(
    draft_logits: Tensor,
    params: SamplingBatch,
    positions: Tensor,
    method: Method = "match",
    *,
    slots: Tensor | None = None,
    draft_vocab: DraftVocab | None = None,
    depth: int | None = None,
) -> Tensor:
    """Draws one draft per request, under its temperature, top-k, top-p and min-p.

    Args:
        draft_logits: [B, Vd], raw.
        params: the requests' sampling options.
        positions: [B], the index in its sequence of the token being drafted.
        method: how the drafts will be verified. `match` shares the target's noise.
        slots: [B], each request's slot in `params`. None is 0..B-1.
        draft_vocab: the target ids of the columns of `draft_logits`. None is 0..Vd-1.
        depth: the index of this draft within its step, from 0. It gives each step fresh noise,
            which `block` requires. `match` ignores it.

    Returns:
        [B] int32 target ids. A row with a NaN, a +inf or no finite logit gives 0.
    """
    checks.check_drafting(draft_logits, params, positions, method, slots, draft_vocab, depth)
    stream = Stream.TARGET if method == "match" else Stream.DRAFT + (depth or 0)
    tokens = torch.empty(len(draft_logits), dtype=torch.int32, device=params.device)
    if len(tokens):
        backend.choose(torch_backend, draft_logits).sample_drafts(
            draft_logits, params, positions, int(stream), slots, draft_vocab, tokens
        )
    return tokens
