"""Averaging the target's rows into a pool: one launch to claim entries, and one to write them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided, unspecialized
from forerun.kernels.lookup import pool
from forerun.kernels.lookup.pool import ScoredRows
from forerun.kernels.lookup.triton_backend.entries import (
    CANDIDATES,
    ENTRY_SIZE,
    KEY,
    MASSES,
    STAMP,
    TOKEN_BITS,
    TOKEN_MASK,
    TOTAL,
    UNSPECIALIZED,
    by_order,
    find,
    largest,
    request_arguments,
)
from forerun.kernels.tree.triton_backend import top_tokens

_CERTAIN_MASS = tl.constexpr(pool.CERTAIN_MASS)
_RATE_BITS = tl.constexpr(pool.RATE_BITS)
_WHOLE = tl.constexpr(2**pool.RATE_BITS)
_RATES = tl.constexpr(pool.RATES)
_NODES = tl.constexpr(32)
_RIVALS = tl.constexpr(256)


def likeliest_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    temperatures = logits.new_ones(len(logits), dtype=torch.float32)
    tokens, probabilities = top_tokens(logits, temperatures, pool.CANDIDATES)
    return tokens, probabilities.div_(probabilities.sum(1, keepdim=True)).nan_to_num_(0)


def recycle(pools: Tensor, history: Tensor, slots: Tensor, ends: Tensor, rows: ScoredRows) -> None:
    batch, num_nodes = len(slots), rows.drafts.shape[1] + 1
    # A claim is twice the entry's place, plus 1 if the row was rejected; or -1.
    claims = slots.new_empty(pool.ORDERS, batch, num_nodes, dtype=torch.int64)
    keys = torch.empty_like(claims)
    common = strided(offsets=rows.offsets, lengths=rows.lengths)
    common.update(claims=claims, keys=keys, probabilities=rows.probabilities.contiguous())
    claim_entries_kernel[batch, triton.cdiv(num_nodes, _NODES.value), pool.ORDERS](
        **common,
        **request_arguments(pools, history, slots, ends),
        drafts=rows.drafts.contiguous(),
        parents=rows.parents.contiguous(),
        path=rows.path.contiguous(),
        path_size=rows.path.shape[1],
        num_nodes=num_nodes,
        num_warps=1,
    )
    write_entries_kernel[batch, num_nodes, pool.ORDERS](
        **common,
        **strided(ends=ends),
        pools=pools,
        tokens=rows.tokens.contiguous(),
        IS_PUBLIC=len(pools) == 1,
        num_warps=1,
    )


@triton.jit(
    do_not_specialize=(
        *UNSPECIALIZED,
        *unspecialized("offsets", "lengths"),
        *("drafts", "parents", "path", "path_size", "num_nodes"),
    )
)
def claim_entries_kernel(
    history: tl.tensor,
    history_stride: tl.tensor,
    token_stride: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    ends: tl.tensor,
    ends_strides: tl.tensor,
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    lengths: tl.tensor,
    lengths_strides: tl.tensor,
    probabilities: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    path: tl.tensor,
    path_size: tl.tensor,
    num_nodes: tl.tensor,
    pool_stride: tl.tensor,
    claims: tl.tensor,
    keys: tl.tensor,
    BUCKETS: tl.constexpr,
) -> None:
    """Finds the entries of one order that some of a request's rows want."""
    request, order = tl.program_id(0).to(tl.int64), tl.program_id(2)
    nodes = tl.program_id(1) * _NODES + tl.arange(0, _NODES).to(tl.int64)
    exists = nodes < num_nodes
    slot = tl.load(slots + request * slots_strides).to(tl.int64)
    length = tl.load(lengths + request * lengths_strides)
    root = tl.load(ends + request * ends_strides) - length
    history += slot * history_stride
    drafts += request * (num_nodes - 1)
    parents += request * (num_nodes - 1)

    newest, above = _climb(tl.where(exists, nodes, 0), drafts, parents, history, token_stride, root)
    second, above = _climb(above, drafts, parents, history, token_stride, root)
    third, above = _climb(above, drafts, parents, history, token_stride, root)
    context_keys, places = find(newest, second, third, order, BUCKETS)

    counts = exists & (tl.where(length > 0, newest, -1) >= 0)
    rows = tl.load(offsets + request * offsets_strides) + nodes
    counts &= tl.load(probabilities + rows * CANDIDATES, counts, 0.0) * _CERTAIN_MASS >= 1
    is_rejected = exists
    for depth in range(tl.minimum(path_size, length.to(tl.int32))):
        is_rejected &= nodes != tl.load(path + request * path_size + depth)
    wanted = 2 * (slot * pool_stride + places) + is_rejected.to(tl.int64)
    indices = (order * tl.num_programs(0) + request) * num_nodes + nodes
    tl.store(claims + indices, tl.where(counts, wanted, -1), exists)
    tl.store(keys + indices, context_keys, exists)


@triton.jit
def _climb(
    nodes: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    history: tl.tensor,
    token_stride: tl.tensor,
    root: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens and the parents of `nodes`. The root is 0, and the text goes on from -1."""
    is_draft = nodes > 0
    written = tl.load(history + tl.maximum(root + nodes, 0) * token_stride, ~is_draft, 0)
    tokens = tl.where(is_draft, tl.load(drafts + nodes - 1, is_draft, 0), written)
    return tokens, tl.where(is_draft, tl.load(parents + nodes - 1, is_draft, 0), nodes - 1)


@triton.jit(do_not_specialize=unspecialized("ends", "offsets", "lengths"))
def write_entries_kernel(
    pools: tl.tensor,
    ends: tl.tensor,
    ends_strides: tl.tensor,
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    lengths: tl.tensor,
    lengths_strides: tl.tensor,
    tokens: tl.tensor,
    probabilities: tl.tensor,
    claims: tl.tensor,
    keys: tl.tensor,
    IS_PUBLIC: tl.constexpr,
) -> None:
    """Averages one row into one entry, unless another row has a better claim to it."""
    request, node, order = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    batch, num_nodes = tl.num_programs(0), tl.num_programs(1)
    own = request * num_nodes + node
    claims += order * batch * num_nodes
    claim = tl.load(claims + own)
    if claim < 0:
        return
    first, last = request * num_nodes, (request + 1) * num_nodes
    if IS_PUBLIC:
        first, last = first * 0, batch.to(tl.int64) * num_nodes
    is_beaten = tl.zeros((_RIVALS,), tl.int1)
    for start in range(first, last, _RIVALS):
        others = start + tl.arange(0, _RIVALS)
        rivals = tl.load(claims + others, others < last, -1)
        is_beaten |= (rivals >> 1 == claim >> 1) & (rivals < claim + (others < own).to(tl.int64))
    if tl.max(is_beaten.to(tl.int32)) > 0:
        return

    entry = pools + (claim >> 1) * ENTRY_SIZE
    key = tl.load(keys + order * batch * num_nodes + own).to(tl.int32)
    length = tl.load(lengths + request * lengths_strides)
    stamp = (tl.load(ends + request * ends_strides) - length + 1).to(tl.int32)
    is_same = tl.load(entry + KEY) == key
    is_written = is_same & (tl.load(entry + STAMP) == stamp)
    rate = by_order(order, _RATES)
    keep = tl.where(is_same, _WHOLE - rate, 0)
    total = (tl.load(entry + TOTAL) * keep >> _RATE_BITS) + (_CERTAIN_MASS * rate >> _RATE_BITS)

    # The entry's candidates, and then the row's.
    both = tl.arange(0, 2 * CANDIDATES)
    is_old, columns = both < CANDIDATES, both % CANDIDATES
    sources = (tl.load(offsets + request * offsets_strides) + node) * CANDIDATES + columns
    ids = tl.where(is_old, tl.load(entry + columns), tl.load(tokens + sources).to(tl.int32))
    added = (tl.load(probabilities + sources) * _CERTAIN_MASS).to(tl.int32) * rate
    masses = tl.where(is_old, tl.load(entry + MASSES + columns) * keep, added) >> _RATE_BITS
    masses = tl.sum(tl.where(ids[:, None] == ids[None, :], masses[None, :], 0), 1)
    candidates = tl.where(masses > 0, masses.to(tl.int64) << TOKEN_BITS | ids, 0)
    best = largest(candidates, CANDIDATES, CANDIDATES)

    tl.debug_barrier()  # every thread has read the entry
    if not is_written:
        places = tl.arange(0, CANDIDATES)
        tl.store(entry + places, (best & TOKEN_MASK).to(tl.int32))
        tl.store(entry + MASSES + places, (best >> TOKEN_BITS).to(tl.int32))
        tl.store(entry + TOTAL, total)
        tl.store(entry + KEY, key)
        tl.store(entry + STAMP, stamp)
