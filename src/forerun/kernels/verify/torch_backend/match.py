"""Draw the target's token at a node, and descend while a child holds it."""

import torch
from torch import Tensor

from forerun.kernels.verify.batch import Feature, FloatField
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import noise
from forerun.kernels.verify.torch_backend.distribution import draw
from forerun.kernels.verify.torch_backend.requests import Requests, Step
from forerun.kernels.verify.types import RelaxedAcceptance


def verify_by_matching(requests: Requests) -> Step:
    """Walks all requests down together, reading one row of each per level."""
    problem, drafts = requests.problem, requests.drafts
    levels = problem.max_depth + 1
    options = clocks = None
    if Feature.SAMPLING in requests.features:
        options = requests.options
        positions = requests.positions + requests.arange(0, levels)
        clocks = noise.clocks(options.key, positions, Stream.TARGET, requests.vocab_size)
    parents = _parents(requests)
    thinking = None if problem.thinking is None else problem.thinking[requests.chunk, None]

    # A request that has stopped stays at the root, and its later tokens are dropped below.
    node = drafts.new_zeros(len(drafts), 1)
    nodes: list[Tensor] = []
    tokens: list[Tensor] = []
    descents: list[Tensor] = []
    bad_rows: list[Tensor] = []
    for depth in range(levels):
        logits = requests.edited_logits(node, depth, tokens)
        token, bad = draw(logits, options, None if clocks is None else clocks[:, depth])
        token = token[:, None]
        nodes.append(node)
        bad_rows.append(bad)
        if depth < problem.max_depth:
            children = parents == node
            if requests.forced_count is not None:
                accepted = children & (depth < requests.forced_count)
            else:
                accepted = children & (drafts == token)
            if problem.relaxed is not None and thinking is not None:
                may_relax = thinking & ~accepted.any(1, keepdim=True)
                accepted |= children & may_relax & _near_best(logits, requests, problem.relaxed)
            descends, child = accepted.max(1, keepdim=True)
            if requests.forced_count is not None or problem.relaxed is not None:
                token = drafts.gather(1, child).where(descends, token)
            descents.append(descends)
            node = child + descends
        tokens.append(token)
        if problem.relaxed is not None and thinking is not None:
            thinking = _think(thinking, token, problem.relaxed)
    return _trim(requests, torch.cat(tokens, 1), torch.cat(nodes, 1), descents, bad_rows)


def _parents(requests: Requests) -> Tensor:
    """[B, N], with -1 for a draft that can never be accepted."""
    drafts, parents = requests.drafts, requests.problem.parents
    own_index = requests.arange(0, drafts.shape[1])
    usable = (drafts >= 0) & (drafts < requests.vocab_size)
    if parents is None:
        return own_index.where(usable, -1)
    parents = parents[requests.chunk]
    return parents.where(usable & (parents <= own_index), -1)


def _trim(
    requests: Requests,
    tokens: Tensor,
    nodes: Tensor,
    descents: list[Tensor],
    bad_rows: list[Tensor],
) -> Step:
    """Ends each request at its first refusal or bad row."""
    bad = torch.stack(bad_rows, 1)
    if requests.unusable is not None:
        bad |= requests.unusable[:, None]
    emits = torch.ones_like(bad)
    if descents:
        emits[:, 1:] = (torch.cat(descents, 1) & ~bad[:, :-1]).cummin(1).values
    tokens = tokens.masked_fill_(bad, 0).where(emits, -1)

    problem, thinking = requests.problem, None
    if problem.relaxed is not None and problem.thinking is not None:
        thinking = problem.thinking[requests.chunk]
        for token in tokens.unbind(1):
            thinking = _think(thinking, token, problem.relaxed)
    return Step(tokens, nodes.where(emits, -1), (bad & emits).any(1), thinking)


def _near_best(logits: Tensor, requests: Requests, relaxed: RelaxedAcceptance) -> Tensor:
    """[B, N]: which drafts the relaxed rule would accept after `logits`, [B, V]."""
    logits = logits.float()
    best = logits.topk(min(relaxed.topk, logits.shape[1])).values
    own = logits.gather(1, requests.drafts.clamp(0, logits.shape[1] - 1))
    options = requests.options
    temperature = options[FloatField.TEMPERATURE].masked_fill(options.greedy, 1)
    total = ((logits - best[:, :1]) / temperature).exp().sum(1, keepdim=True)
    gap = (1 - ((own - best[:, :1]) / temperature).exp()) / total
    return (own >= best[:, -1:]) & (gap <= relaxed.delta) & own.isfinite()


def _think(thinking: Tensor, token: Tensor, relaxed: RelaxedAcceptance) -> Tensor:
    return (thinking | (token == relaxed.begin_token)) & (token != relaxed.end_token)
