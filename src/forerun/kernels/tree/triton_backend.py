"""The tree kernels in Triton. docs/kernels.md describes their design."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided, unspecialized

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_NO_KEY = tl.constexpr(-(2**63))
_LOG2_E = tl.constexpr(1.4426950408889634)
_LARGEST_ID = tl.constexpr(2**31 - 1)

_BLOCK = tl.constexpr(256)  # tokens that one summary stands for
_BLOCKS_PER_PROGRAM = tl.constexpr(16)
_PLACED = tl.constexpr(32)  # candidates that one program places
_RIVALS = tl.constexpr(256)  # and how many others it compares them with at a time
_HEAT = 1024  # candidates that are compared with each other, unless `count` asks for more
_NODES = tl.constexpr(32)
_CLEARED = tl.constexpr(1024)


def top_tokens(logits: Tensor, temperatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    blocks = triton.cdiv(vocab_size, _BLOCK.value)
    best_keys = logits.new_empty(rows, blocks, dtype=torch.int64)
    totals = logits.new_empty(rows, blocks, dtype=torch.float32)
    tokens = logits.new_empty(rows, count, dtype=torch.int64)
    probabilities = logits.new_empty(rows, count, dtype=torch.float32)
    common = strided(logits=logits, temperatures=temperatures)
    common.update(best_keys=best_keys, totals=totals, VOCAB_SIZE=vocab_size, BLOCKS=blocks)
    summarize_blocks_kernel[rows, triton.cdiv(blocks, _BLOCKS_PER_PROGRAM.value)](**common)
    # One warp finds a maximum without a barrier, and the kernel is a chain of maxima.
    padded_blocks = triton.next_power_of_2(blocks)
    top_tokens_kernel[rows,](
        **common,
        tokens=tokens,
        probabilities=probabilities,
        count=count,
        PADDED_BLOCKS=padded_blocks,
        num_warps=1 if padded_blocks <= 1024 else 4,
    )
    return tokens, probabilities


def score_children(
    columns: Tensor,
    probabilities: Tensor,
    parent_scores: Tensor,
    target_ids: Tensor | None,
    ngram_candidates: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    rows, width = columns.shape
    tokens, scores = columns.new_empty(rows, width), probabilities.new_empty(rows, width)
    ngram_tokens, ngram_weights = ngram_candidates or (None, None)
    score_children_kernel[rows,](
        **strided(parent_scores=parent_scores, target_ids=target_ids),
        **strided(ngram_tokens=ngram_tokens, ngram_weights=ngram_weights),
        columns=columns.contiguous(),
        probabilities=probabilities.contiguous(),
        tokens=tokens,
        scores=scores,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        num_warps=1,
    )
    return tokens, scores


def best_nodes(scores: Tensor, count: int) -> Tensor:
    """A tournament: each heat sends its best `count` on, in order, until one heat is left."""
    heat = triton.next_power_of_2(max(_HEAT, 4 * count))
    indices = None
    while True:
        batch, size = scores.shape
        survivors = size // heat * count + min(size % heat, count)
        best_scores = scores.new_empty(batch, survivors)
        best_indices = scores.new_empty(batch, survivors, dtype=torch.int64)
        best_nodes_kernel[batch, triton.cdiv(size, _PLACED.value)](
            scores=scores,
            row_stride=scores.stride(0),
            stride=scores.stride(1),
            indices=indices,
            best_scores=best_scores,
            best_indices=best_indices,
            size=size,
            heat=heat,
            count=count,
            survivors=survivors,
        )
        if size <= heat:
            return best_indices
        scores, indices = best_scores, best_indices


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    batch, size = parents.shape
    ancestors = parents.new_empty(batch, size, size, dtype=torch.bool)
    tree_ancestors_kernel[batch, triton.cdiv(size, _NODES.value)](
        parents=parents,
        row_stride=parents.stride(0),
        stride=parents.stride(1),
        ancestors=ancestors.view(torch.uint8),
        size=size,
        max_depth=min(max_depth, size - 1),
    )
    return ancestors


@triton.jit(do_not_specialize=unspecialized("temperatures"))
def summarize_blocks_kernel(
    logits: tl.tensor,
    logits_strides: tl.tuple,
    temperatures: tl.tensor,
    temperatures_strides: tl.tensor,
    best_keys: tl.tensor,
    totals: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Finds each block's best token, and its softmax weight in units of that token's."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * _BLOCKS_PER_PROGRAM + tl.arange(0, _BLOCKS_PER_PROGRAM)
    ids = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = _load_logits(logits + row * logits_strides[0], logits_strides[1], ids, VOCAB_SIZE)
    sharpness = _sharpness(temperatures + row * temperatures_strides)
    best = tl.max(values, 1)
    best_ids = tl.min(tl.where(values == best[:, None], ids, _LARGEST_ID), 1)
    weights = _weights(values, best[:, None], sharpness)
    tl.store(best_keys + row * BLOCKS + blocks, _key(best, best_ids), blocks < BLOCKS)
    tl.store(totals + row * BLOCKS + blocks, tl.sum(weights, 1), blocks < BLOCKS)


@triton.jit(do_not_specialize=(*unspecialized("temperatures"), "count"))
def top_tokens_kernel(
    logits: tl.tensor,
    logits_strides: tl.tuple,
    temperatures: tl.tensor,
    temperatures_strides: tl.tensor,
    best_keys: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    probabilities: tl.tensor,
    count: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Takes the best of the blocks' leaders, `count` times, and refills that block's place."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, PADDED_BLOCKS)
    leaders = tl.load(best_keys + row * BLOCKS + blocks, blocks < BLOCKS, _NO_KEY)
    block_totals = tl.load(totals + row * BLOCKS + blocks, blocks < BLOCKS, 0.0)
    sharpness = _sharpness(temperatures + row * temperatures_strides)
    block_bests = tl.where(blocks < BLOCKS, _value(leaders), _LOWEST)
    best = tl.max(block_bests)
    # The best token adds 1, unless no logit is usable.
    total = tl.maximum(tl.sum(block_totals * _weights(block_bests, best, sharpness)), 1.0)

    for place in range(count):
        key = tl.max(leaders)
        token = key.to(tl.int32) ^ _LARGEST_ID
        tl.store(tokens + row * count + place, token)
        tl.store(
            probabilities + row * count + place, _weights(_value(key), best, sharpness) / total
        )
        ids = token // _BLOCK * _BLOCK + tl.arange(0, _BLOCK)
        keys = _key(
            _load_logits(logits + row * logits_strides[0], logits_strides[1], ids, VOCAB_SIZE), ids
        )
        runner_up = tl.max(tl.where(keys < key, keys, _NO_KEY))
        leaders = tl.where(blocks == token // _BLOCK, runner_up, leaders)


@triton.jit(do_not_specialize=unspecialized("parent_scores", "ngram_tokens", "ngram_weights"))
def score_children_kernel(
    columns: tl.tensor,
    probabilities: tl.tensor,
    parent_scores: tl.tensor,
    parent_scores_strides: tl.tensor,
    target_ids: tl.tensor | None,
    target_ids_strides: tl.tensor,
    ngram_tokens: tl.tensor | None,
    ngram_tokens_strides: tl.tensor,
    ngram_weights: tl.tensor | None,
    ngram_weights_strides: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """One program takes one node's children."""
    node, places = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)
    children, inside = node * WIDTH + places, places < WIDTH
    token = tl.load(columns + children, inside, 0)
    probability = tl.load(probabilities + children, inside, 0.0)
    if target_ids is not None:
        token = tl.load(target_ids + token * target_ids_strides)
    if ngram_tokens is not None and ngram_weights is not None:
        candidate = tl.load(ngram_tokens + node * ngram_tokens_strides)
        weight = tl.load(ngram_weights + node * ngram_weights_strides)
        is_candidate = inside & (token == candidate)
        probability = tl.minimum(
            probability * (1 - weight) + tl.where(is_candidate, weight, 0), 1.0
        )
        is_new = tl.sum(is_candidate.to(tl.int32)) == 0
        gives_way = (places == WIDTH - 1) & (weight > probability) & is_new
        token = tl.where(gives_way, candidate, token)
        probability = tl.where(gives_way, weight, probability)
    parent_score = tl.load(parent_scores + node * parent_scores_strides)
    tl.store(tokens + children, token, inside)
    tl.store(scores + children, probability * parent_score, inside)


@triton.jit(do_not_specialize=("scores", "row_stride", "stride", "size", "count", "survivors"))
def best_nodes_kernel(
    scores: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    indices: tl.tensor | None,
    best_scores: tl.tensor,
    best_indices: tl.tensor,
    size: tl.tensor,
    heat: tl.tensor,
    count: tl.tensor,
    survivors: tl.tensor,
) -> None:
    """Places a few candidates by counting those of their heat that beat them.

    `indices` names the candidates of a later round. Equal scores still lie in order of index there.
    """
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PLACED
    scores += row * row_stride
    own = first + tl.arange(0, _PLACED)
    own_scores = tl.load(scores + own.to(tl.int64) * stride, own < size, 0.0)
    beaten = tl.zeros((_PLACED, _RIVALS), tl.int32)
    heat_start = first // heat * heat
    for rival in range(heat_start, tl.minimum(heat_start + heat, size), _RIVALS):
        rivals = rival + tl.arange(0, _RIVALS)[None, :]
        # What lies past the end comes last by index too, so it beats nothing.
        rival_scores = tl.load(scores + rivals.to(tl.int64) * stride, rivals < size, float("-inf"))
        wins_tie = (rival_scores == own_scores[:, None]) & (rivals < own[:, None])
        beaten += ((rival_scores > own_scores[:, None]) | wins_tie).to(tl.int32)
    places = tl.sum(beaten, 1)
    survives = (own < size) & (places < count)
    targets = row * survivors + first // heat * count + places
    names = own.to(tl.int64) if indices is None else tl.load(indices + row * size + own, own < size)
    tl.store(best_scores + targets, own_scores, survives)
    tl.store(best_indices + targets, names, survives)


@triton.jit(do_not_specialize=("parents", "row_stride", "stride", "size", "max_depth"))
def tree_ancestors_kernel(
    parents: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    ancestors: tl.tensor,
    size: tl.tensor,
    max_depth: tl.tensor,
) -> None:
    """Clears the rows of a few nodes, then walks each node up to its root, marking the way."""
    request, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _NODES
    ancestors += (request * size + first) * size
    num_elements = tl.minimum(_NODES, size - first) * size
    for element in range(0, num_elements, _CLEARED):
        elements = element + tl.arange(0, _CLEARED)
        tl.store(ancestors + elements, 0, elements < num_elements)
    tl.debug_barrier()  # one thread clears what another marks

    lanes = tl.arange(0, _NODES)
    nodes = tl.where(first + lanes < size, first + lanes, -1).to(tl.int64)
    for _ in range(max_depth + 1):
        exists = (nodes >= 0) & (nodes < size)
        tl.store(ancestors + lanes * size + nodes, 1, exists)
        nodes = tl.load(parents + request * row_stride + nodes * stride, exists, -1).to(tl.int64)


@triton.jit
def _load_logits(
    row: tl.tensor, stride: tl.tensor, ids: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tl.tensor:
    """As float32. What is unusable, or past the end, becomes the lowest finite value."""
    values = tl.load(row + ids.to(tl.int64) * stride, ids < VOCAB_SIZE, 0.0).to(tl.float32)
    return tl.where((ids < VOCAB_SIZE) & (tl.abs(values) <= -_LOWEST), values, _LOWEST)


@triton.jit
def _sharpness(temperature: tl.tensor) -> tl.tensor:
    """What turns a difference of logits into one of base-2 logarithms. It stays finite."""
    return _LOG2_E / tl.maximum(tl.load(temperature), 1e-37)


@triton.jit
def _weights(values: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    is_usable = values > _LOWEST
    return tl.where(is_usable, tl.exp2((tl.where(is_usable, values, best) - best) * sharpness), 0.0)


@triton.jit
def _key(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """An int64 that orders tokens by value, and then by lowest id. -0.0 counts as 0.0."""
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _LARGEST_ID), bits)
    return (ordered.to(tl.int64) << 32) | (ids ^ _LARGEST_ID).to(tl.int64)


@triton.jit
def _value(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> 32).to(tl.int32)
    magnitude = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -magnitude, magnitude)
