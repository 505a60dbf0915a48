"""From a summarised row to a token. The target and the drafter share all of it."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend import noise
from forerun.kernels.verify.triton_backend.arguments import Source
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.rows import (
    Row,
    is_finite,
    load_masses,
    load_tops,
    read_block,
)
from forerun.kernels.verify.triton_backend.truncation import truncate


class Distribution(NamedTuple):
    """A logit from `cut` up weighs 2 ** ((logit - best) * scale), and they add up to `total`.

    The row is bad unless `best` is finite.
    """

    best: tl.tensor
    cut: tl.tensor
    total: tl.tensor


@triton.jit
def settle(
    source: Source, row: Row, needs_total: tl.constexpr, config: tl.constexpr
) -> Distribution:
    tops = load_tops(source, row, config)
    best = tl.where(row.request.usable, tl.max(tops), float("inf"))
    cut, total = -float("inf"), 1.0
    if config.sampling:
        total = tl.sum(load_masses(source, row, tops, best, config))
        if config.truncates and (is_finite(best) & ~row.request.greedy):
            cut, total = truncate(source, row, tops, total, best, needs_total, config)
    return Distribution(best, cut, total)


@triton.jit
def weigh(logits: tl.tensor, row: Row, distribution: Distribution) -> tl.tensor:
    weights = tl.exp2((logits - distribution.best) * row.scale)
    return tl.where(logits >= distribution.cut, weights, 0.0)


@triton.jit
def argmax(source: Source, row: Row, config: tl.constexpr) -> tl.tensor:
    block = tl.argmax(load_tops(source, row, config), 0)
    return block * BLOCK + tl.argmax(read_block(source, row, block, config), 0)


@triton.jit
def draw(
    source: Source, row: Row, p: Distribution, stream: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """The row's token, or -1 if the row is bad."""
    token = -1
    if is_finite(p.best):
        if config.sampling and ~row.request.greedy:
            token = race(source, row, p, stream, source, row, p, None, config)
        else:
            token = argmax(source, row, config)
    return token


@triton.jit
def race(
    source: Source,
    row: Row,
    p: Distribution,
    stream: tl.tensor,
    draft: Source,
    draft_row: Row,
    q: Distribution,
    factor: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Draws from the weights of p or, given a `factor`, from (factor * p - q)+. -1 if that is 0.

    The summary bounds each block's score from above. Blocks are read in the order of their
    bounds until none that is left can win, which without truncation or a draft is after one.
    """
    state = noise.stream_state(row.request.key, row.request.position + row.depth, stream)
    blocks = tl.arange(0, config.padded_blocks)
    tops = load_tops(source, row, config)
    masses = tl.where(tops >= p.cut, load_masses(source, row, tops, p.best, config), 0.0)
    bounds = masses / noise.clock(state, blocks + BLOCK)
    if factor is not None:
        bounds *= factor
    lane_clocks = noise.clock(state, tl.arange(0, BLOCK))

    token, leading_score = -1, 0.0
    bound, block = tl.max(bounds, 0, return_indices=True)
    while bound > leading_score:
        weights = weigh(read_block(source, row, block, config), row, p)
        if factor is not None:
            covered = weigh(read_block(draft, draft_row, block, config), draft_row, q)
            weights = tl.maximum(weights * factor - covered, 0.0)
        score = tl.sum(weights) / noise.clock(state, block + BLOCK)
        if score > leading_score:
            token, leading_score = block * BLOCK + tl.argmax(weights / lane_clocks, 0), score
        bounds = tl.where(blocks == block, 0.0, bounds)
        bound, block = tl.max(bounds, 0, return_indices=True)
    return token
