"""What both kernels know of a pool: where a context's entry is, and how to rank candidates."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided, unspecialized
from forerun.kernels.lookup import pool

ORDERS = tl.constexpr(pool.ORDERS)
CANDIDATES = tl.constexpr(pool.CANDIDATES)
MASSES = tl.constexpr(pool.MASSES)
TOTAL = tl.constexpr(pool.TOTAL)
KEY = tl.constexpr(pool.KEY)
STAMP = tl.constexpr(pool.STAMP)
ENTRY_SIZE = tl.constexpr(pool.ENTRY_SIZE)
TOKEN_BITS = tl.constexpr(pool.TOKEN_BITS)
TOKEN_MASK = tl.constexpr(2**pool.TOKEN_BITS - 1)
_MULTIPLIERS = tl.constexpr(pool.MULTIPLIERS)
_KEY_MASK = tl.constexpr(pool.KEY_MASK)

UNSPECIALIZED = ("history", "history_stride", "pool_stride", *unspecialized("slots", "ends"))


def request_arguments(
    pools: Tensor, history: Tensor, slots: Tensor, ends: Tensor
) -> dict[str, Any]:
    return strided(slots=slots, ends=ends) | {
        "history": history,
        "history_stride": history.stride(0),
        "token_stride": history.stride(1),
        "pool_stride": pools.shape[1] if len(pools) > 1 else 0,
        "BUCKETS": pool.buckets_of(pools),
    }


@triton.jit
def by_order(orders: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    shorter = tl.where(orders == 0, VALUES[0], VALUES[1])
    return tl.where(orders < 2, shorter, tl.where(orders == 2, VALUES[2], VALUES[3]))


@triton.jit
def find(
    newest: tl.tensor, second: tl.tensor, third: tl.tensor, orders: tl.tensor, BUCKETS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The key of a context of int64 tokens at each order, and its entry's place in a pool."""
    keys = tl.where(orders > 0, (newest + 1) * _MULTIPLIERS[0], 0)
    keys += tl.where(orders > 1, (second + 1) * _MULTIPLIERS[1], 0)
    keys = ((keys + tl.where(orders > 2, (third + 1) * _MULTIPLIERS[2], 0)) & _KEY_MASK).to(
        tl.int32
    )
    return keys, tl.where(orders > 0, 1 + (orders - 1) * BUCKETS + keys % BUCKETS, 0)


@triton.jit
def largest(values: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[PADDED], the `COUNT` largest distinct positive `values` in order, and then zeros."""
    places = tl.arange(0, PADDED)
    chosen = tl.zeros((PADDED,), tl.int64)
    for place in range(COUNT):
        best = tl.max(values)
        chosen = tl.where(places == place, best, chosen)
        values = tl.where(values == best, 0, values)
    return chosen
