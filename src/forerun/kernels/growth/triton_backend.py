"""Growing a tree in Triton. One program takes one request, whose tensors are all contiguous."""

import torch
import triton.language as tl
from torch import Tensor

from forerun.kernels.growth.types import Frontier, Seedling
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.small import lanes_for, small_kernel
from forerun.kernels.step import DraftTensors

_RIVALS = tl.constexpr(16)
_COLUMNS = tl.constexpr(64)


def plant_tree(
    tokens: Tensor,
    slots: Tensor,
    ends: Tensor,
    temperatures: Tensor,
    min_temperature: float,
    width: int,
    suffix_size: int,
) -> Seedling:
    batch, root = len(slots), _new_frontier(slots, len(slots), 1, suffix_size)
    lengths, scoring = slots.new_empty(batch), temperatures.new_empty(batch * width)
    plant_kernel[batch,](
        texts=tokens,
        texts_stride=tokens.stride(0),
        slots=slots,
        ends=ends,
        temperatures=temperatures,
        temperatures_stride=temperatures.stride(0),
        min_temperature=min_temperature,
        **root._asdict(),
        lengths=lengths,
        scoring=scoring,
        WIDTH=width,
        SUFFIX=suffix_size,
        LANES=lanes_for(max(width, suffix_size)),
        num_warps=1,
    )
    return Seedling(root, lengths, scoring)


def add_level(
    candidates: DraftTensors, first: int, frontier: Frontier, tokens: Tensor, scores: Tensor
) -> Frontier:
    (batch, nodes, suffix_size), width = frontier.suffixes.shape, tokens.shape[1]
    best = _new_frontier(tokens, batch, width, suffix_size)
    add_level_kernel[batch,](
        all_tokens=candidates.tokens,
        all_parents=candidates.parents,
        all_scores=candidates.survival,
        num_candidates=candidates.tokens.shape[1],
        first=first,
        nodes=nodes,
        node_numbers=frontier.numbers,
        node_suffixes=frontier.suffixes,
        child_tokens=tokens,
        child_scores=scores,
        **best._asdict(),
        WIDTH=width,
        SUFFIX=suffix_size,
        CHILDREN=lanes_for(width * width),
        num_warps=1 if width <= 8 else 8,
    )
    return best


def prune_tree(candidates: DraftTensors, kept: Tensor) -> DraftTensors:
    drafts = DraftTensors(*(each.new_empty(kept.shape) for each in candidates))
    prune_kernel[len(kept),](
        all_tokens=candidates.tokens,
        all_parents=candidates.parents,
        all_scores=candidates.survival,
        num_candidates=candidates.tokens.shape[1],
        kept=kept,
        size=kept.shape[1],
        **drafts._asdict(),
    )
    return drafts


def extend_mask(
    slots: Tensor, starts: Tensor, ancestors: Tensor, sources: Tensor
) -> tuple[RowLayout, Tensor]:
    (batch, width), cached, new = sources.shape, ancestors.shape[1], slots.new_empty
    mask = TreeMask(starts, ancestors.new_empty(batch * width, cached + width))
    layout = RowLayout(slots, new(batch + 1), new(batch), (width,) * batch, batch * width, mask)
    positions = new(batch * width)
    extend_mask_kernel[batch,](
        tree_starts=starts,
        old_ancestors=ancestors.view(torch.uint8),
        cached=cached,
        sources=sources.contiguous(),
        ancestors=mask.ancestors.view(torch.uint8),
        offsets=layout.offsets,
        starts=layout.starts,
        positions=positions,
        WIDTH=width,
        LANES=lanes_for(width),
    )
    return layout, positions


def _new_frontier(like: Tensor, batch: int, width: int, suffix_size: int) -> Frontier:
    numbers, tokens, sources = (like.new_empty(batch, width) for _ in range(3))
    scores = like.new_empty(batch, width, dtype=torch.float32)
    return Frontier(numbers, tokens, scores, sources, like.new_empty(batch, width, suffix_size))


@small_kernel
def plant_kernel(
    texts: tl.tensor,
    texts_stride: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    temperatures: tl.tensor,
    temperatures_stride: tl.tensor,
    min_temperature: tl.tensor,
    numbers: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    sources: tl.tensor,
    suffixes: tl.tensor,
    lengths: tl.tensor,
    scoring: tl.tensor,
    WIDTH: tl.constexpr,
    SUFFIX: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, lanes = tl.program_id(0), tl.arange(0, LANES)
    slot, end = tl.load(slots + request), tl.load(ends + request)
    text, places = texts + slot * texts_stride, end + 1 - SUFFIX + lanes
    suffix = tl.load(text + places, (places >= 0) & (lanes < SUFFIX), -1)
    tl.store(suffixes + request * SUFFIX + lanes, suffix, lanes < SUFFIX)
    tl.store(numbers + request, 0)
    tl.store(tokens + request, tl.load(text + end))
    tl.store(scores + request, 1.0)
    tl.store(sources + request, 0)
    tl.store(lengths + request, end + 1)
    temperature = tl.maximum(tl.load(temperatures + slot * temperatures_stride), min_temperature)
    tl.store(scoring + request * WIDTH + lanes, temperature, lanes < WIDTH)


@small_kernel
def add_level_kernel(
    all_tokens: tl.tensor,
    all_parents: tl.tensor,
    all_scores: tl.tensor,
    num_candidates: tl.tensor,
    first: tl.tensor,
    nodes: tl.tensor,
    node_numbers: tl.tensor,
    node_suffixes: tl.tensor,
    child_tokens: tl.tensor,
    child_scores: tl.tensor,
    numbers: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    sources: tl.tensor,
    suffixes: tl.tensor,
    WIDTH: tl.constexpr,
    SUFFIX: tl.constexpr,
    CHILDREN: tl.constexpr,
) -> None:
    """Places each child by counting those that beat it. The best write themselves out."""
    request, children, size = tl.program_id(0).to(tl.int64), tl.arange(0, CHILDREN), nodes * WIDTH
    inside, source = children < size, children // WIDTH
    token = tl.load(child_tokens + request * size + children, inside, 0)
    score = tl.load(child_scores + request * size + children, inside, -1.0)
    columns = request * num_candidates + first + children
    tl.store(all_tokens + columns, token, inside)
    tl.store(all_scores + columns, score, inside)
    tl.store(
        all_parents + columns, tl.load(node_numbers + request * nodes + source, inside), inside
    )

    place = tl.zeros((CHILDREN,), tl.int32)
    for first_rival in range(0, size, _RIVALS):
        rivals = first_rival + tl.arange(0, _RIVALS)[None, :]
        theirs = tl.load(child_scores + request * size + rivals, rivals < size, -1.0)
        wins_tie = (theirs == score[:, None]) & (rivals < children[:, None])
        place += tl.sum(((theirs > score[:, None]) | wins_tie).to(tl.int32), 1)
    is_best, out = inside & (place < WIDTH), request * WIDTH + place
    tl.store(numbers + out, first + 1 + children, is_best)
    tl.store(tokens + out, token, is_best)
    tl.store(scores + out, score, is_best)
    tl.store(sources + out, source, is_best)
    for index in tl.static_range(1, SUFFIX):
        earlier = tl.load(node_suffixes + (request * nodes + source) * SUFFIX + index, is_best)
        tl.store(suffixes + out * SUFFIX + index - 1, earlier, is_best)
    tl.store(suffixes + out * SUFFIX + SUFFIX - 1, token, is_best)


@small_kernel
def prune_kernel(
    all_tokens: tl.tensor,
    all_parents: tl.tensor,
    all_scores: tl.tensor,
    num_candidates: tl.tensor,
    kept: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    survival: tl.tensor,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    for first in range(0, size, _COLUMNS):
        own = first + tl.arange(0, _COLUMNS)
        inside, out = own < size, request * size + own
        columns = request * num_candidates + tl.load(kept + out, inside, 0)
        score, parent = tl.load(all_scores + columns), tl.load(all_parents + columns)
        row = tl.zeros((_COLUMNS,), tl.int32)
        for first_other in range(0, size, _RIVALS):
            others = first_other + tl.arange(0, _RIVALS)[None, :]
            numbers = tl.load(kept + request * size + others, others < size, -2) + 1
            row += tl.sum(tl.where(numbers == parent[:, None], others + 1, 0), 1)
        tl.store(tokens + out, tl.where(score == 0, -1, tl.load(all_tokens + columns)), inside)
        tl.store(parents + out, row, inside)
        tl.store(survival + out, score, inside)


@small_kernel
def extend_mask_kernel(
    tree_starts: tl.tensor,
    old_ancestors: tl.tensor,
    cached: tl.tensor,
    sources: tl.tensor,
    ancestors: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    start, rows = tl.load(tree_starts + request), request * WIDTH + lanes
    tl.store(offsets + request, request * WIDTH)
    tl.store(offsets + request + 1, (request + 1) * WIDTH, request == tl.num_programs(0) - 1)
    tl.store(starts + request, start + cached)
    tl.store(positions + rows, start + cached // WIDTH, lanes < WIDTH)
    old_rows = request * WIDTH + tl.load(sources + rows, lanes < WIDTH, 0)
    for first in range(0, cached + WIDTH, _COLUMNS):
        columns, exists = first + tl.arange(0, _COLUMNS)[None, :], lanes[:, None] < WIDTH
        old = old_ancestors + old_rows[:, None] * cached + columns
        sees = (tl.load(old, exists & (columns < cached), 0) != 0) | (
            columns == cached + lanes[:, None]
        )
        entries = ancestors + rows[:, None] * (cached + WIDTH) + columns
        tl.store(entries, sees.to(tl.uint8), exists & (columns < cached + WIDTH))
