"""What one node emits, and where the walk goes from it. Nodes don't depend on one another."""

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend import noise
from forerun.kernels.verify.triton_backend.arguments import Rule, Source
from forerun.kernels.verify.triton_backend.distribution import (
    Distribution,
    argmax,
    draw,
    race,
    settle,
    weigh,
)
from forerun.kernels.verify.triton_backend.requests import WARP, Request, load_draft
from forerun.kernels.verify.triton_backend.rows import (
    Row,
    is_finite,
    load_masses,
    load_tops,
    read_one,
    summarise,
)
from forerun.kernels.verify.triton_backend.truncation import measure, to_floor, to_key
from forerun.kernels.verify.types import MAX_DRAFTS

_NO_CHILD = tl.constexpr(MAX_DRAFTS)


@triton.jit
def summarise_node(
    target: Source,
    draft: Source,
    row: Row,
    draft_row: Row,
    split: tl.tensor,
    splits: tl.tensor,
    config: tl.constexpr,
) -> None:
    summarise(target, row, split, splits, config)
    if config.dense and _has_q(row):
        summarise(draft, draft_row, split, splits, config)


@triton.jit
def _has_q(row: Row) -> tl.tensor:
    return (row.node < row.request.max_depth) & ~row.request.greedy


@triton.jit
def decide(
    target: Source, draft: Source, rule: Rule, row: Row, draft_row: Row, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A summarised node's token, or -1 if its row is bad; and the next node, or 0 to stop."""
    p = settle(target, row, config.dense, config)
    if config.dense:
        token, child = _by_rejection(target, draft, rule, row, draft_row, p, config)
    else:
        token, child = _by_matching(target, rule, row, p, config)
    return token, child


@triton.jit
def _by_matching(
    target: Source, rule: Rule, row: Row, p: Distribution, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    request = row.request
    token = draw(target, row, p, noise.TARGET, config)
    index = tl.cast(_NO_CHILD, tl.int32)
    if (token >= 0) & (row.depth < request.max_depth):
        if rule.forced_whole is None:
            index = _first_child(target, row, row.node, token, config)
        elif row.depth < forced_count(rule, request):
            index = _first_child(target, row, row.node, None, config)
        if rule.thinking is not None and (
            (index == _NO_CHILD) & thinking_at(rule, request, row.node, config)
        ):
            index = _first_child(target, row, row.node, None, config)
            while index != _NO_CHILD and _fails_relaxed(target, rule, row, index, p.best, config):
                index = _first_child(target, row, index + 1, None, config)
    child = 0
    if index != _NO_CHILD:
        child = index + 1
        if rule.forced_whole is not None or rule.thinking is not None:
            token, _ = load_draft(request, index, config)
    return token, child


@triton.jit
def _first_child(
    target: Source, row: Row, start: tl.tensor, token: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """The first draft from `start` on that follows the row's node, and holds `token` if given."""
    first = tl.cast(_NO_CHILD, tl.int32)
    while (first == _NO_CHILD) & (start < row.request.num_drafts):
        indices = start + tl.arange(0, WARP)
        drafts, parents = load_draft(row.request, indices, config)
        fits = (parents == row.node) & (drafts < target.size)
        if token is not None:
            fits &= drafts == token
        first = tl.min(tl.where(fits, indices, _NO_CHILD))
        start = start + WARP
    return first


@triton.jit
def _by_rejection(
    target: Source,
    draft: Source,
    rule: Rule,
    row: Row,
    draft_row: Row,
    p: Distribution,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    request = row.request
    ratio, q = judge_draft(target, draft, row, draft_row, p, config)
    token, _ = load_draft(request, row.node, config)
    if rule.forced_whole is None:
        accepted = acceptance_uniform(request, row.node) < ratio
    else:
        accepted = (row.node < forced_count(rule, request)) & can_follow(target, row, p, config)
    if not accepted:
        token = draw_last(target, draft, row, draft_row, p, q, ratio, 1.0, config)
    return token, tl.where(accepted, row.node + 1, 0)


@triton.jit
def can_follow(target: Source, row: Row, p: Distribution, config: tl.constexpr) -> tl.tensor:
    """Whether a chain's row is good, and the draft after it is one of the target's tokens."""
    token, _ = load_draft(row.request, row.node, config)
    in_range = (token >= 0) & (token < target.size)
    return in_range & is_finite(p.best) & (row.node < row.request.max_depth)


@triton.jit
def judge_draft(
    target: Source, draft: Source, row: Row, draft_row: Row, p: Distribution, config: tl.constexpr
) -> tuple[tl.tensor, Distribution]:
    """p(x) / q(x) for the draft x after a chain's row, and q.

    The ratio is -1 if the chain ends here: at a bad row, or a draft that q could not have given.
    """
    token, _ = load_draft(row.request, row.node, config)
    ratio, q = -1.0, p
    if _has_q(row):
        if (token >= 0) & (token < draft.size) & is_finite(p.best):
            q = settle(draft, draft_row, True, config)
            q_draft = weigh(read_one(draft, draft_row, token, config), draft_row, q) / q.total
            p_draft = weigh(read_one(target, row, token, config), row, p) / p.total
            ratio = tl.where(is_finite(q.best) & (q_draft > 0), p_draft / q_draft, -1.0)
    elif can_follow(target, row, p, config):
        ratio = tl.where(argmax(target, row, config) == token, 1.0, 0.0)
    return ratio, q


@triton.jit
def draw_last(
    target: Source,
    draft: Source,
    row: Row,
    draft_row: Row,
    p: Distribution,
    q: Distribution,
    ratio: tl.tensor,
    carried: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """A chain's last token: from (carried * p - q)+ if a draft was refused here, else from p."""
    token = -1
    if (ratio >= 0) & ~row.request.greedy:
        factor = carried / p.total * q.total
        token = race(target, row, p, noise.TARGET, draft, draft_row, q, factor, config)
    # Rounding can refuse a draft although q covers p. Nothing is left then, and p stands in.
    if token < 0:
        token = draw(target, row, p, noise.TARGET, config)
    return token


@triton.jit
def acceptance_uniform(request: Request, index: tl.tensor) -> tl.tensor:
    return noise.uniform(noise.stream_state(request.key, request.position, noise.ACCEPT), index)


@triton.jit
def forced_count(rule: Rule, request: Request) -> tl.tensor:
    uniform = noise.uniform(noise.stream_state(request.key, request.position, noise.FORCED), 0)
    return tl.cast(rule.forced_whole, tl.int32) + tl.where(uniform < rule.forced_fraction, 1, 0)


@triton.jit
def thinking_at(rule: Rule, request: Request, node: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The state after the drafts that lead to `node`: the latest marker among them decides."""
    thinking = tl.load(rule.thinking + request.index) != 0
    while node > 0:
        token, node = load_draft(request, node - 1, config)
        if (token == rule.begin_token) | (token == rule.end_token):
            thinking, node = token == rule.begin_token, 0
    return thinking


@triton.jit
def _fails_relaxed(
    target: Source, rule: Rule, row: Row, index: tl.tensor, best: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    token, _ = load_draft(row.request, index, config)
    logit = read_one(target, row, tl.maximum(token, 0), config)
    tops = load_tops(target, row, config)
    total = tl.sum(load_masses(target, row, tops, best, config))
    gap = (1 - tl.exp2((logit - best) * row.scale)) / total
    passes = (token >= 0) & is_finite(logit) & (gap <= rule.relaxed_delta)
    passes &= tl.sum((tops > logit).to(tl.int32)) < rule.relaxed_topk
    if passes:
        just_above = to_floor(to_key(logit, 0) + 1, 0)
        better = measure(target, row, tops, best, just_above, config)[0]
        passes = better < rule.relaxed_topk
    return ~passes
