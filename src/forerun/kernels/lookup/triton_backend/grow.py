"""Growing a whole tree in one launch, with a program for each request."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.lookup import pool
from forerun.kernels.lookup.triton_backend.entries import (
    CANDIDATES,
    ENTRY_SIZE,
    KEY,
    MASSES,
    ORDERS,
    TOKEN_BITS,
    TOKEN_MASK,
    TOTAL,
    UNSPECIALIZED,
    by_order,
    find,
    largest,
    request_arguments,
)

_SCORE_SHIFT = tl.constexpr(pool.PARENT_BITS + pool.TOKEN_BITS)
_PARENT_MASK = tl.constexpr(2**pool.PARENT_BITS - 1)
_CERTAIN_SCORE = tl.constexpr(pool.CERTAIN_SCORE)
_ORDER_WEIGHTS = tl.constexpr(pool.ORDER_WEIGHTS)
_UNSEEN_WEIGHT = tl.constexpr(pool.UNSEEN_WEIGHT)
_MATCH_WEIGHTS = tl.constexpr(pool.MATCH_WEIGHTS)
_LONGEST_WEIGHED = tl.constexpr(pool.LONGEST_WEIGHED)
_COLUMN_BITS = tl.constexpr(pool.COLUMN_BITS)
_COLUMN_MASK = tl.constexpr(2**pool.COLUMN_BITS - 1)

# A node's candidates: those of its entries, and then those from the text.
_LANES = tl.constexpr((pool.CONTEXT + 1) * pool.CANDIDATES)
_ROOT_TILE = tl.constexpr(2048)
_TILE_ELEMENTS = 4096
_TOKENS_PER_TEST = tl.constexpr(4)
_NODES = tl.constexpr(64)


def grow_ngram_tree(
    pools: Tensor,
    history: Tensor,
    slots: Tensor,
    ends: Tensor,
    depth: int,
    width: int,
    size: int,
    longest_match: int,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, padded_width = len(slots), triton.next_power_of_2(width)
    columns = triton.cdiv(depth + history.shape[1], 16) * 16
    tokens = history.new_empty(batch, size, dtype=torch.int64)
    parents, survival = torch.empty_like(tokens), tokens.new_empty(batch, size, dtype=torch.float32)
    grow_ngram_tree_kernel[batch,](
        **request_arguments(pools, history, slots, ends),
        pools=pools,
        matches=tokens.new_empty(batch, 2, width, columns, dtype=torch.int8),
        num_columns=columns,
        nodes=tokens.new_empty(batch, depth, width),
        tokens=tokens,
        parents=parents,
        survival=survival,
        depth=depth,
        size=size,
        longest=longest_match,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        TILE=min(_TILE_ELEMENTS // padded_width, _ROOT_TILE.value),
        num_warps=8 if padded_width <= 8 else 16,
    )
    return tokens, parents, survival


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "depth", "size", "longest"))
def grow_ngram_tree_kernel(
    pools: tl.tensor,
    pool_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    token_stride: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    ends: tl.tensor,
    ends_strides: tl.tensor,
    matches: tl.tensor,
    num_columns: tl.tensor,
    nodes: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    survival: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    longest: tl.tensor,
    BUCKETS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Scores the children of a level's nodes and keeps the best, `depth` times; then sorts them.

    `matches` holds two levels of match lengths, by node and column. Column c stands for the
    successor at index `c - depth + level`, so a match keeps its column as it grows.
    """
    request = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + request * slots_strides).to(tl.int64)
    end = tl.load(ends + request * ends_strides).to(tl.int32)
    history += slot * history_stride
    pools += slot * pool_stride * ENTRY_SIZE
    matches += request * 2 * WIDTH * num_columns
    nodes += request * depth * WIDTH
    _match_before_root(history, token_stride, end, depth, longest, matches)

    # Every place of the first level is the root, and only the first has a score.
    frontier = tl.arange(0, PADDED_WIDTH)
    sources = tl.zeros((PADDED_WIDTH,), tl.int32)
    scores = tl.where(frontier == 0, _CERTAIN_SCORE, 0).to(tl.int64)
    newest = tl.load(history + (sources + end) * token_stride)
    second = tl.load(history + tl.maximum(sources + end - 1, 0) * token_stride)
    third = tl.load(history + tl.maximum(sources + end - 2, 0) * token_stride)
    for level in range(depth):
        tl.debug_barrier()  # the level above has written its matches
        above = matches + (level % 2 * WIDTH + sources) * num_columns
        below = matches + ((level + 1) % 2 * WIDTH + frontier) * num_columns
        found = _extend_matches(
            history, token_stride, end, depth - level, longest, newest, above, below, WIDTH, TILE
        )
        ids, weights, totals = _candidates(
            pools, history, token_stride, depth - level, found, newest, second, third, BUCKETS
        )
        chances = weights.to(tl.int64) * scores[:, None] // totals[:, None]
        # A node is its score, its parent's place in the level above, and its token.
        children = chances << _SCORE_SHIFT | frontier[:, None] << TOKEN_BITS | ids
        best = largest(tl.where(chances > 0, children, 0), WIDTH, PADDED_WIDTH)
        tl.store(nodes + level * WIDTH + frontier, best, frontier < WIDTH)
        scores, sources = best >> _SCORE_SHIFT, (best >> TOKEN_BITS & _PARENT_MASK).to(tl.int32)
        third, second = tl.gather(second, sources, 0), tl.gather(newest, sources, 0)
        newest = best & TOKEN_MASK

    tl.debug_barrier()
    outputs = request * size
    _write_best(
        nodes, depth * WIDTH, size, tokens + outputs, parents + outputs, survival + outputs, WIDTH
    )


@triton.jit
def _match_before_root(
    history: tl.tensor,
    token_stride: tl.tensor,
    end: tl.tensor,
    depth: tl.tensor,
    longest: tl.tensor,
    matches: tl.tensor,
) -> None:
    """Writes the matches of the token before the root, which the first level then extends."""
    for first in range(0, end + depth + 1, _ROOT_TILE):
        columns = first + tl.arange(0, _ROOT_TILE)
        is_matching = columns <= end + depth
        matched = tl.zeros((_ROOT_TILE,), tl.int32)
        back = 0
        # Most tiles stop matching at once. A few tokens per test let their loads overlap.
        while (back < longest - 1) & (tl.max(is_matching.to(tl.int32)) > 0):
            was_matching = is_matching
            for _ in tl.static_range(_TOKENS_PER_TEST):
                back += 1
                places = columns - depth - 1 - back
                wanted = tl.load(history + (end - back) * token_stride, back <= end, -2)
                earlier = tl.load(history + places * token_stride, was_matching & (places >= 0), -1)
                is_matching &= earlier == wanted
                matched += is_matching.to(tl.int32)
        tl.store(matches + columns, matched.to(tl.int8), columns <= end + depth)


@triton.jit
def _extend_matches(
    history: tl.tensor,
    token_stride: tl.tensor,
    end: tl.tensor,
    shift: tl.tensor,
    longest: tl.tensor,
    newest: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Extends the matches `above` [F] by `newest` [F], and writes them `below` [F].

    Returns:
        [F, CANDIDATES], the best of each column modulo `CANDIDATES`, as its length and its column.
    """
    is_node = (tl.arange(0, newest.shape[0]) < WIDTH)[:, None]
    best = tl.zeros((newest.shape[0], TILE), tl.int32)
    # The newest token has no successor, so no match may end on it.
    for first in range(0, end + shift + 1, TILE):
        columns = first + tl.arange(0, TILE)
        exists = columns <= end + shift
        places = columns - shift - 1
        earlier = tl.load(history + places * token_stride, exists & (places >= 0), -1).to(tl.int32)
        matched = tl.load(above[:, None] + columns[None, :], exists[None, :], 0).to(tl.int32)
        goes_on = earlier[None, :] == newest.to(tl.int32)[:, None]
        matched = tl.where(goes_on, tl.minimum(matched + 1, longest), 0)
        tl.store(below[:, None] + columns[None, :], matched.to(tl.int8), is_node & exists[None, :])
        best = tl.maximum(best, tl.where(goes_on, matched << _COLUMN_BITS | columns[None, :], 0))
    return tl.max(tl.reshape(best, (newest.shape[0], TILE // CANDIDATES, CANDIDATES)), 1)


@triton.jit
def _candidates(
    pools: tl.tensor,
    history: tl.tensor,
    token_stride: tl.tensor,
    shift: tl.tensor,
    found: tl.tensor,
    newest: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    BUCKETS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each node's candidates [F, lanes], each one's weight with its equals', and the totals [F]."""
    lanes = tl.arange(0, _LANES)[None, :]
    orders, columns = lanes // CANDIDATES + 1, lanes % CANDIDATES
    keys, places = find(newest[:, None], second[:, None], third[:, None], orders, BUCKETS)
    is_hit = tl.load(pools + places * ENTRY_SIZE + KEY, orders < ORDERS, -1) == keys
    # The empty context stands in for a token that has no entry.
    entries = pools + tl.where(is_hit, places, 0) * ENTRY_SIZE
    order_weights = by_order(tl.where(is_hit, orders, 0), _ORDER_WEIGHTS)
    is_hit |= orders == 1
    ids = tl.load(entries + columns, is_hit, 0)
    weights = tl.load(entries + MASSES + columns, is_hit, 0) * order_weights
    totals = tl.load(entries + TOTAL, is_hit & (columns == 0), 0) * order_weights

    found = tl.gather(found, tl.broadcast_to(columns, ids.shape), 1)
    matched = tl.where(orders == ORDERS, tl.minimum(found >> _COLUMN_BITS, _LONGEST_WEIGHED), 0)
    successors = (found & _COLUMN_MASK) - shift
    ids += tl.load(history + successors * token_stride, matched > 0, 0).to(tl.int32)
    match_weights = matched * (_MATCH_WEIGHTS[0] + _MATCH_WEIGHTS[1] * matched * matched)
    weights += match_weights
    joined = tl.sum(tl.where(ids[:, :, None] == ids[:, None, :], weights[:, None, :], 0), 2)
    return ids, joined, tl.sum(totals + match_weights, 1) + _UNSEEN_WEIGHT


@triton.jit
def _write_best(
    nodes: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    survival: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the `size` best of `count` nodes, in order. A tie goes to the earlier."""
    for first in range(0, count, _NODES):
        own = first + tl.arange(0, _NODES)
        fields = tl.load(nodes + own, own < count, 0)
        scores = fields >> _SCORE_SHIFT
        above = own - own % WIDTH - WIDTH + (fields >> TOKEN_BITS & _PARENT_MASK).to(tl.int32)
        is_deep = (own >= WIDTH) & (own < count)
        parent_scores = tl.load(nodes + above, is_deep, 0) >> _SCORE_SHIFT
        places, parent_places = tl.zeros_like(own), tl.zeros_like(own)
        for start in range(0, count, _NODES):
            others = start + tl.arange(0, _NODES)
            rivals = (tl.load(nodes + others, others < count, -1) >> _SCORE_SHIFT).to(tl.int32)
            places += _count_better(scores, own, rivals, others)
            parent_places += _count_better(parent_scores, above, rivals, others)
        is_kept = (own < count) & (places < size)
        tl.store(tokens + places, tl.where(scores > 0, fields & TOKEN_MASK, -1), is_kept)
        tl.store(parents + places, tl.where(is_deep, parent_places + 1, 0), is_kept)
        tl.store(survival + places, scores.to(tl.float32) * (1 / _CERTAIN_SCORE), is_kept)


@triton.jit
def _count_better(
    scores: tl.tensor, indices: tl.tensor, rivals: tl.tensor, others: tl.tensor
) -> tl.tensor:
    is_earlier = (others[None, :] < indices[:, None]).to(tl.int32)
    return tl.sum((rivals[None, :] + is_earlier > scores.to(tl.int32)[:, None]).to(tl.int32), 1)
