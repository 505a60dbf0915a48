"""Rejection sampling and block verification of chains that were drawn from q."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import noise
from forerun.kernels.verify.torch_backend.distribution import argmax, race, weigh, weigh_drafts
from forerun.kernels.verify.torch_backend.requests import Requests, Step


def verify_by_ratios(requests: Requests) -> Step:
    """Keeps a prefix of each chain, then draws from what q left of p."""
    problem, options = requests.problem, requests.options
    assert problem.draft_logits is not None
    batch, depth, vocab_size = len(requests.drafts), problem.max_depth, requests.vocab_size
    drafts, levels = requests.drafts[:, :depth], requests.levels

    logits = requests.edited_chains(levels)
    p, bad = _by_request(*weigh(logits, options.repeated(depth + 1)), batch)
    draft_logits = problem.draft_logits[requests.chunk, :depth].flatten(0, 1)
    draft_weights = weigh_drafts(draft_logits, options.repeated(depth), problem.draft_vocab)
    q, bad_q = _by_request(*draft_weights, batch)
    if requests.unusable is not None:
        bad = bad | requests.unusable[:, None]
    p_total, q_total = p.sum(2), q.sum(2)
    p_draft = _at(p[:, :depth], drafts) / p_total[:, :depth]
    q_draft = _at(q, drafts) / q_total
    q = q[..., :vocab_size] if q.shape[2] >= vocab_size else pad(q, (0, vocab_size - q.shape[2]))

    # A chain ends at a draft that q could not have given. Its last row then draws from p.
    greedy = options.greedy
    in_range = requests.in_vocabulary(drafts)
    drawn = torch.where(greedy, in_range, ~bad_q & (q_draft > 0))
    length = _leading(drawn & ~bad[:, :depth])
    is_best = argmax(p.flatten(0, 1))[0].view(batch, -1)[:, :depth] == drafts
    ratios = torch.where(greedy, is_best, p_draft / q_draft).where(levels[:-1] < length, 0)
    uniforms = noise.uniforms(options.key, requests.positions, Stream.ACCEPT, depth)[:, 0]

    if problem.method == "block":
        carried = _carried_weights(ratios)
        scales = carried[:, 1:depth] * q_total[:, 1:] / p_total[:, 1:depth]
        spare = (p[:, 1:depth] * scales[..., None]).sub_(q[:, 1:]).clamp_(min=0).sum(2)
        count = _block_count(carried, pad(spare / q_total[:, 1:], (0, 1)), uniforms, length)
    else:
        carried = torch.ones_like(p_total)
        count = _leading(uniforms < ratios)
    if requests.forced_count is not None:
        count = torch.minimum(requests.forced_count, _leading(in_range & ~bad[:, :depth]))

    last_q = count.clamp(max=depth - 1)
    weights = _row(p, count)
    scale = (carried / p_total).gather(1, count) * q_total.gather(1, last_q)
    residual = (weights * scale).sub_(_row(q, last_q)).clamp_(min=0)
    # Rounding can refuse a draft although q covers p. Nothing is left then, and p stands in.
    refused = pad(drawn, (0, 1)).gather(1, count) & ~greedy & (residual.sum(1, keepdim=True) > 0)
    clocks = noise.clocks(options.key, requests.positions + count, Stream.TARGET, vocab_size)
    last = race(torch.where(refused, residual, weights), clocks[:, 0], greedy)

    error = bad.gather(1, count)
    tokens = pad(drafts, (0, 1)).scatter_(1, count, last[:, None].masked_fill_(error, 0))
    emits = levels <= count
    return Step(tokens.where(emits, -1), levels.where(emits, -1), count, error)


def _carried_weights(ratios: Tensor) -> Tensor:
    """[B, K+1]: w[0] = 1 and w[i + 1] = min(1, w[i] * ratios[i])."""
    weights = [torch.ones_like(ratios[:, 0])]
    for ratio in ratios.unbind(1):
        weights.append((weights[-1] * ratio).nan_to_num_(0).clamp_(max=1))
    return torch.stack(weights, 1)


def _block_count(carried: Tensor, spare: Tensor, uniforms: Tensor, length: Tensor) -> Tensor:
    """[B, 1]: the longest prefix to pass, where `spare` [B, K] is the sum of (w * p - q)+."""
    kept = torch.arange(1, carried.shape[1], device=carried.device)
    weights = carried[:, 1:]
    thresholds = (spare / (spare + (1 - weights))).where((kept < length) & (weights < 1), weights)
    return (kept * ((uniforms < thresholds) & (weights > 0))).amax(1, keepdim=True)


def _by_request(weights: Tensor, bad: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    return weights.unflatten(0, (batch, -1)), bad.view(batch, -1)


def _at(weights: Tensor, tokens: Tensor) -> Tensor:
    """[B, K]: the weight of each token in its row of [B, K, V], or 0 if it has no column."""
    columns = tokens.clamp(0, weights.shape[2] - 1)
    return weights.gather(2, columns[..., None])[..., 0].where(columns == tokens, 0)


def _row(weights: Tensor, index: Tensor) -> Tensor:
    """[B, V]: row `index` [B, 1] of each request's [K, V]."""
    first = torch.arange(len(weights), device=weights.device) * weights.shape[1]
    return weights.flatten(0, 1).index_select(0, first + index[:, 0])


def _leading(flags: Tensor) -> Tensor:
    """[B, 1]: how many of each row's flags are set before the first that is not."""
    return flags.cumprod(1).sum(1, keepdim=True)
