"""The pool of recycled candidates, and the weights that turn candidates into chances.

An entry holds a running average of what the target predicted after a context. A pool's first is
for the empty context. Hash tables for one, two and three tokens follow, in which a new context
evicts the one before. The last entry takes unwanted writes.

All arithmetic is in integers, so that no order of summing can change a draft. The weights are
fitted on SmolLM2-135M-Instruct's greedy replies.
"""

from typing import NamedTuple

from torch import Tensor

CONTEXT = 3
ORDERS = CONTEXT + 1
"""An entry's order is the length of its context."""
CANDIDATES = 8
"""How many tokens an entry keeps, and how many matches in the text a node considers."""

# An entry's columns. It begins with its tokens.
MASSES = CANDIDATES
TOTAL = 2 * CANDIDATES
"""What the masses would sum to, had no token been dropped. It grows with each row averaged."""
KEY = TOTAL + 1
STAMP = KEY + 1
"""Marks the step that last wrote the entry, so that a repeat of that step leaves it alone."""
ENTRY_SIZE = STAMP + 1

# A context's key is the sum of each token's id plus one, newest first, times these; in 31 bits.
MULTIPLIERS = (1, 0x2545F491, 0x5851F42D)
KEY_MASK = 2**31 - 1

TOKEN_BITS = 24
PARENT_BITS = 5
COLUMN_BITS = 24
"""A match is its length and then its place in the text, in an int32."""
CERTAIN_MASS = 2**14
CERTAIN_SCORE = 2**24

# By order: the weight of a new row in the average, in 256ths.
RATE_BITS = 8
RATES = (16, 48, 80, 96)

# A candidate's chance is its weight over that of all the node's sources, and of none of them.
ORDER_WEIGHTS = (5, 18, 44, 180)
UNSEEN_WEIGHT = 8 * CERTAIN_MASS
# A match of m tokens weighs m * (a + b * m * m), up to this length.
MATCH_WEIGHTS = (15_000, 7_000)
LONGEST_WEIGHED = 8


class ScoredRows(NamedTuple):
    """What the target predicted in a step over B requests, with up to N drafts each.

    Attributes:
        tokens: [R, CANDIDATES] int64, each row's likeliest tokens.
        probabilities: [R, CANDIDATES] float32. A row whose first is 0 is ignored.
        offsets: [B], each request's first row, its root. Draft j has the (j + 1)th row after it.
        drafts, parents: [B, N] int64, as in `Drafts`.
        path: [B, P], the accepted rows, counted from the root and padded with -1.
        lengths: [B], how many tokens each request emitted. One that emitted none is ignored.
    """

    tokens: Tensor
    probabilities: Tensor
    offsets: Tensor
    drafts: Tensor
    parents: Tensor
    path: Tensor
    lengths: Tensor


def pool_shape(buckets: int) -> tuple[int, int]:
    """Of an int32 pool with that many entries in each hash table."""
    return CONTEXT * buckets + 2, ENTRY_SIZE


def buckets_of(pools: Tensor) -> int:
    return (pools.shape[1] - 2) // CONTEXT
