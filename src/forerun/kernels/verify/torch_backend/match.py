"""Draw the target's token at a node, and descend while a child holds it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.kernels.verify.batch import EDITS, Feature, FloatField
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import noise
from forerun.kernels.verify.torch_backend.distribution import argmax, draw
from forerun.kernels.verify.torch_backend.requests import Requests, Step, first_columns
from forerun.kernels.verify.types import Problem, RelaxedAcceptance

# The calls that draw one level of a tree take about as long as reading this many logits.
CALL_LOGITS = 100_000


def match_chains(requests: Requests, draws: tuple[Tensor, Tensor] | None = None) -> Step:
    """Draws from every row at once, unless `draw_ragged_chains` has for the whole batch."""
    drafts, levels = first_columns(requests.drafts, requests.problem.max_depth), requests.levels
    if draws is None:
        tokens, bad = _draw_chains(requests, levels)
    else:
        tokens, bad = (each[requests.chunk] for each in draws)
    if requests.forced_count is None:
        descends = tokens[:, :-1] == drafts
    else:
        descends = requests.in_vocabulary(drafts) & (levels[:-1] < requests.forced_count)
        tokens[:, :-1] = drafts.where(descends, tokens[:, :-1])
    return _trim(requests, tokens, levels, descends, bad)


def draw_ragged_chains(problem: Problem, chunks: list[slice]) -> tuple[Tensor, Tensor]:
    """Draws only from the packed rows that there are, a chunk of them at a time.

    Returns:
        The tokens, and which rows are bad, each [B, levels]. A row that isn't there is bad.
    """
    batch = Requests(problem, slice(0, len(problem.draft_tokens)))
    assert batch.unusable is not None
    absent = torch.cat([batch.unusable[:, None], batch.drafts[:, : problem.max_depth] < 0], 1)
    present = absent.flatten().argsort(stable=True)
    tokens, bad = torch.zeros_like(absent, dtype=torch.long), torch.ones_like(absent)
    for chunk in chunks:
        owners, levels = present[chunk] // absent.shape[1], present[chunk] % absent.shape[1]
        drawn, is_bad = _draw_chains(Requests(problem, owners), levels[:, None])
        tokens[owners, levels], bad[owners, levels] = drawn[:, 0], is_bad[:, 0]
    return tokens, bad


def _draw_chains(requests: Requests, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens and the bad rows, each [B, P], at `levels`: [B, P], or `requests.levels`."""
    logits, clocks = requests.edited_chains(levels), _clocks(requests, levels)
    width = levels.shape[-1]
    if clocks is None:
        return argmax(logits, (-1, width))
    tokens, bad = draw(logits, requests.options.repeated(width), clocks.flatten(0, 1))
    return tokens.view(-1, width), bad.view(-1, width)


def match_trees(requests: Requests) -> Step:
    """Walks all requests down together, reading one row of each per level."""
    problem, drafts, relaxed = requests.problem, requests.drafts, requests.problem.relaxed
    parents, clocks = _parents(requests), _clocks(requests, requests.levels)
    thinking = None if problem.thinking is None else problem.thinking[requests.chunk, None]

    # A request that has stopped goes back to the root, and its later tokens are dropped.
    node = drafts.new_zeros(len(drafts), 1)
    nodes: list[Tensor] = []
    tokens: list[Tensor] = []
    bad_rows: list[Tensor] = []
    best = _best_of_every_node(requests)
    for depth in range(problem.max_depth + 1):
        if best is not None:
            token, bad = (each.gather(1, node) for each in best)
        else:
            logits = requests.edited_logits(node, depth, tokens)
            if clocks is None:
                token, bad = argmax(logits, (-1, 1))
            else:
                drawn = draw(logits, requests.options, clocks[:, depth])
                token, bad = (each[:, None] for each in drawn)
        nodes.append(node)
        bad_rows.append(bad)
        if depth < problem.max_depth:
            children = parents == node
            if requests.forced_count is None:
                accepted = children & (drafts == token)
            else:
                accepted = children & (depth < requests.forced_count)
            if relaxed is not None and thinking is not None:
                may_relax = thinking & ~accepted.any(1, keepdim=True)
                accepted |= children & may_relax & _near_best(logits, requests, relaxed)
            descends, child = accepted.max(1, keepdim=True)
            if requests.forced_count is not None or relaxed is not None:
                token = drafts.gather(1, child).where(descends, token)
            node = child + descends
        tokens.append(token)
        if relaxed is not None and thinking is not None:
            thinking = _think(thinking, token, relaxed)
    path = torch.cat(nodes, 1)
    return _trim(requests, torch.cat(tokens, 1), path, path[:, 1:] > 0, torch.cat(bad_rows, 1))


def _best_of_every_node(requests: Requests) -> tuple[Tensor, Tensor] | None:
    """Each node's greedy token and whether its row is bad, [B, 1 + N], if that is the quicker way.

    None if the trees are large, or if a token depends on more than its own row.
    """
    problem, (batch, size) = requests.problem, requests.drafts.shape
    logits = problem.target_logits
    if (
        requests.features & (EDITS | Feature.SAMPLING)
        or problem.relaxed is not None
        or problem.bitmask is not None
        or logits.numel() > (problem.max_depth + 1) * (batch * requests.vocab_size + CALL_LOGITS)
    ):
        return None
    # Within a model's step, the page faults of a wider copy cost more than it saves.
    best = argmax(logits.flatten(0, -2), (*logits.shape[:-1], 1), widens=False)
    tokens, bad = (requests.rows(each, requests.arange(0, size + 1)) for each in best)
    return tokens.view(batch, -1), bad.view(batch, -1)


def _clocks(requests: Requests, levels: Tensor) -> Tensor | None:
    """The noise at each level, or None if every request is greedy."""
    if Feature.SAMPLING not in requests.features:
        return None
    positions = requests.positions + levels
    return noise.clocks(requests.options.key, positions, Stream.TARGET, requests.vocab_size)


def _parents(requests: Requests) -> Tensor:
    """[B, N], with -1 for a draft that can never be accepted."""
    drafts, parents = requests.drafts, requests.problem.parents
    own_index = requests.arange(0, drafts.shape[1])
    parents = own_index if parents is None else parents[requests.chunk]
    return parents.where(requests.in_vocabulary(drafts) & (parents <= own_index), -1)


def _trim(requests: Requests, tokens: Tensor, path: Tensor, descends: Tensor, bad: Tensor) -> Step:
    """Ends each request at its first refusal or bad row. `descends` lacks the last level."""
    if requests.unusable is not None:
        bad = bad | requests.unusable[:, None]
    last = (pad(descends, (0, 1)) > bad).min(1, keepdim=True).indices
    dropped = requests.levels > last
    tokens = tokens.masked_fill_(bad, 0).masked_fill_(dropped, -1)

    problem, thinking = requests.problem, None
    if problem.relaxed is not None and problem.thinking is not None:
        thinking = problem.thinking[requests.chunk]
        for token in tokens.unbind(1):
            thinking = _think(thinking, token, problem.relaxed)
    return Step(tokens, path.masked_fill(dropped, -1), last, bad.gather(1, last), thinking)


def _near_best(logits: Tensor, requests: Requests, relaxed: RelaxedAcceptance) -> Tensor:
    """[B, N]: which drafts the relaxed rule would accept after `logits`, [B, V]."""
    logits, options = logits.float(), requests.options
    best = logits.topk(min(relaxed.topk, logits.shape[1])).values
    own = logits.gather(1, requests.drafts.clamp(0, logits.shape[1] - 1))
    temperature = options[FloatField.TEMPERATURE].masked_fill(options.greedy, 1)
    total = ((logits - best[:, :1]) / temperature).exp().sum(1, keepdim=True)
    gap = (1 - ((own - best[:, :1]) / temperature).exp()) / total
    return (own >= best[:, -1:]) & (gap <= relaxed.delta) & own.isfinite()


def _think(thinking: Tensor, token: Tensor, relaxed: RelaxedAcceptance) -> Tensor:
    return (thinking | (token == relaxed.begin_token)) & (token != relaxed.end_token)
