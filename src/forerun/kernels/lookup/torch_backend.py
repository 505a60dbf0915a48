"""Recycling and tree growing in PyTorch. Tensors are small, so it is written in few operations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.lookup import pool
from forerun.kernels.lookup.pool import (
    CANDIDATES,
    COLUMN_BITS,
    CONTEXT,
    ENTRY_SIZE,
    KEY,
    MASSES,
    ORDERS,
    PARENT_BITS,
    STAMP,
    TOKEN_BITS,
    ScoredRows,
)
from forerun.kernels.tree.torch_backend import LOWEST, best_nodes

TOKEN_MASK = 2**TOKEN_BITS - 1


def likeliest_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    # This is `top_tokens` without its softmax over whole rows, which takes a CPU most of its time.
    values = logits.to(torch.float32, copy=True).nan_to_num_(LOWEST, LOWEST, LOWEST)
    tokens = best_nodes(values, CANDIDATES)
    best = values.gather(1, tokens)
    return tokens, best.softmax(1) * (best > LOWEST)


def recycle(pools: Tensor, history: Tensor, slots: Tensor, ends: Tensor, rows: ScoredRows) -> None:
    tables, roots = _Tables(pools, slots), ends - rows.lengths
    nodes = torch.arange(rows.drafts.shape[1] + 1, device=slots.device)
    # The root's context goes in front of the drafts, as a chain.
    tokens = torch.cat([_contexts(history, slots, roots).flip(1), rows.drafts], 1)
    parents = F.pad(rows.parents + 2, (CONTEXT, 0))
    parents[:, 2] = 1
    above = parents[:, 2:]
    contexts = tokens[:, 2:], tokens.gather(1, above), tokens.gather(1, parents.gather(1, above))
    keys, places = tables.find(torch.stack(contexts, 2))

    sources = (rows.offsets[:, None] + nodes).clamp_(max=len(rows.tokens) - 1)
    predicted = (rows.probabilities[sources] * pool.CERTAIN_MASS).long()
    counts = (contexts[0] >= 0) & (predicted[..., 0] > 0) & (rows.lengths[:, None] > 0)
    unwanted = tables.firsts + pools.shape[1] - 1
    places = places.where(counts[..., None], unwanted)
    is_rejected = (rows.path[:, None] != nodes[:, None]).all(2, keepdim=True)
    claims, order = is_rejected.add(places, alpha=2).flatten().sort(stable=True)
    is_first = F.pad((claims >> 1).diff(), (1, 0), value=1) > 0
    wins = is_first.scatter(0, order, is_first).view_as(places)

    old = tables.read(places)
    is_same = old[..., KEY] == keys
    stamps = (roots + 1)[:, None, None].expand_as(keys)
    wins &= ~(is_same & (old[..., STAMP] == stamps))
    rates = _constants(pool.RATES, slots)[:, None]
    kept = old[..., MASSES:KEY] * ((2**pool.RATE_BITS - rates) * is_same[..., None])
    kept >>= pool.RATE_BITS
    added = F.pad(predicted, (0, 1), value=pool.CERTAIN_MASS)[:, :, None] * rates >> pool.RATE_BITS
    new_tokens = rows.tokens[sources][:, :, None].expand(-1, -1, ORDERS, -1)
    tokens = torch.cat([old[..., :MASSES], new_tokens], 3)
    masses = _join_duplicates(tokens, torch.cat([kept[..., :-1], added[..., :-1]], 3))
    best = tokens.add(masses, alpha=2**TOKEN_BITS).topk(CANDIDATES).values
    best *= best > TOKEN_MASK
    tail = torch.stack([kept[..., -1] + added[..., -1], keys, stamps], 3)
    entries = torch.cat([best & TOKEN_MASK, best >> TOKEN_BITS, tail], 3).int()
    tables.entries[places.where(wins, unwanted)] = entries * wins[..., None]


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
    batch, device = len(slots), slots.device
    tables, text = _Tables(pools, slots), _Matches(history, slots, ends, depth, longest_match)
    contexts = _contexts(history, slots, ends)[:, None]
    scores = torch.full((batch, 1, 1), pool.CERTAIN_SCORE, device=device)
    order_weights = _constants(pool.ORDER_WEIGHTS, slots)
    parent_fields = (torch.arange(width, device=device) << TOKEN_BITS)[:, None]
    levels = []
    for level in range(depth):
        keys, places = tables.find(contexts)
        entries = tables.read(places)
        is_hit = entries[..., KEY] == keys
        is_hit[..., 0] = ~is_hit[..., 1]
        recycled = entries[..., MASSES:KEY] * (order_weights * is_hit)[..., None]
        successors, weights = text.candidates(level)
        totals = torch.cat([recycled[..., -1], weights], 2).sum(2, keepdim=True)
        tokens = torch.cat([entries[..., :MASSES].flatten(2), successors], 2)
        weights = _join_duplicates(tokens, torch.cat([recycled[..., :-1].flatten(2), weights], 2))
        scores = weights.mul_(scores).div_(totals.add_(pool.UNSEEN_WEIGHT), rounding_mode="trunc")
        # A node is its score, its parent's place in the level above, and its token.
        children = tokens.add_(parent_fields[: tokens.shape[1]])
        children.add_(scores, alpha=2 ** (PARENT_BITS + TOKEN_BITS))
        levels.append(children.flatten(1).topk(width).values)
        if level + 1 < depth:
            scores, sources, tokens = _fields(levels[-1][..., None])
            contexts = torch.cat([tokens, contexts.gather(1, sources.expand(-1, -1, 2))], 2)
            text.descend(level, tokens, sources)

    scores, sources, tokens = _fields(torch.cat(levels, 1))
    sources *= scores > 0
    survival, kept = (each[:, :size] for each in scores.sort(descending=True, stable=True))
    new_rows = torch.arange(1, size + 1, device=device).expand_as(kept)
    # The root is the level before the first.
    rows = F.pad(torch.zeros_like(tokens).scatter_(1, kept, new_rows), (width, 0))
    parents = rows.gather(1, kept - kept % width + sources.gather(1, kept))
    tokens = tokens.gather(1, kept).masked_fill_(survival == 0, -1)
    return tokens, parents, survival.float() / pool.CERTAIN_SCORE


class _Tables:
    """Each request's entries, among those of all pools."""

    def __init__(self, pools: Tensor, slots: Tensor) -> None:
        self.entries, self._buckets = pools.view(-1, ENTRY_SIZE), pool.buckets_of(pools)
        self.firsts = slots.view(-1, 1, 1).long() * (pools.shape[1] if len(pools) > 1 else 0)
        starts = 0, *range(1, pools.shape[1] - 1, self._buckets)[:CONTEXT]
        self._starts = self.firsts + _constants(starts, slots)
        self._multipliers = _constants(pool.MULTIPLIERS, slots)

    def find(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the places [B, F, ORDERS] of the entries for `contexts` [B, F, CONTEXT]."""
        keys = F.pad(
            ((contexts + 1) * self._multipliers).cumsum(2).bitwise_and_(pool.KEY_MASK), (1, 0)
        )
        return keys, (keys % self._buckets).add_(self._starts)

    def read(self, places: Tensor) -> Tensor:
        return F.embedding(places, self.entries).long()


class _Matches:
    """How many of each frontier node's last tokens match, at every place in its request's text.

    Column c stands for the successor at index `c - depth + level`, so a match keeps its column.
    """

    def __init__(
        self, history: Tensor, slots: Tensor, ends: Tensor, depth: int, longest: int
    ) -> None:
        device, length = slots.device, history.shape[1]
        self._width = width = -(-(depth + length) // CANDIDATES) * CANDIDATES
        text = history[slots]
        margins = (longest + depth, width - length)
        self._successors = F.pad(text, margins)[:, longest:]
        # The newest token has no successor, so no match may end on it.
        is_past = torch.arange(length, device=device) >= ends[:, None]
        earlier = F.pad(text.masked_fill(is_past, -1).int(), margins, value=-1)
        self._earlier = earlier[:, None, longest:]
        places = ends[:, None] - torch.arange(longest, device=device)
        suffix = text.gather(1, places.clamp(min=0)).masked_fill_(places < 0, -2).int()
        is_equal = earlier.unfold(1, width, 1)[:, :longest].flip(1) == suffix[..., None]
        matched = is_equal.cumprod(1, dtype=torch.uint8).sum(1, keepdim=True, dtype=torch.int32)
        self._columns = torch.arange(width, dtype=torch.int32, device=device)
        self._matches = self._columns.add(matched, alpha=2**COLUMN_BITS)
        self._longest = self._columns + (longest << COLUMN_BITS)
        self._firsts = torch.arange(len(slots), device=device)[:, None, None]
        lengths = torch.arange(longest + 1, device=device).clamp_(max=pool.LONGEST_WEIGHED)
        self._weights = lengths * (pool.MATCH_WEIGHTS[0] + pool.MATCH_WEIGHTS[1] * lengths**2)

    def candidates(self, level: int) -> tuple[Tensor, Tensor]:
        """The successors of each node's matches, and their weights. Both are [B, F, CANDIDATES]."""
        best = self._matches.unflatten(2, (-1, CANDIDATES)).amax(2).long()
        columns = (best & 2**COLUMN_BITS - 1).flatten(1)
        successors = self._successors[:, level:].gather(1, columns).view_as(best)
        return successors, self._weights.take(best >> COLUMN_BITS)

    def descend(self, level: int, tokens: Tensor, sources: Tensor) -> None:
        """Moves on to the nodes with these `tokens` and parents, both [B, F, 1]."""
        parents = sources.add(self._firsts, alpha=self._matches.shape[1])[..., 0]
        longer = F.embedding(parents, self._matches.flatten(0, 1)).add_(2**COLUMN_BITS)
        goes_on = self._earlier[..., level : level + self._width] == tokens.int()
        self._matches = longer.clamp_max_(self._longest).where(goes_on, self._columns)


def _contexts(history: Tensor, slots: Tensor, ends: Tensor) -> Tensor:
    """[B, CONTEXT], the tokens up to `ends`, newest first. A short text repeats its first."""
    places = ends[:, None] - torch.arange(CONTEXT, device=ends.device)
    return history[slots[:, None], places.clamp_(min=0)]


def _join_duplicates(tokens: Tensor, weights: Tensor) -> Tensor:
    """Moves the weights of equal tokens to one of them, along the last dimension."""
    firsts = (tokens[..., None] == tokens[..., None, :]).max(-1).indices
    return torch.zeros_like(weights).scatter_add_(-1, firsts, weights)


def _fields(nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    upper = nodes >> TOKEN_BITS
    return upper >> PARENT_BITS, upper & 2**PARENT_BITS - 1, nodes & TOKEN_MASK


def _constants(values: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.tensor(values, device=like.device)
