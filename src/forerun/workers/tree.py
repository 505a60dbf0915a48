"""Growing a draft tree by path probability, for any drafter that can expand a node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from forerun.config import TreeDecodingConfig
from forerun.host import Drafts, Prices, SpecMetadata
from forerun.kernels.growth import add_level, plant_tree, prune_tree
from forerun.kernels.growth.torch_backend import select as select
from forerun.kernels.ngram import ngram_candidates
from forerun.kernels.step import DraftTensors
from forerun.kernels.tree import best_nodes, score_children, top_tokens
from forerun.kernels.verify import DraftVocab
from forerun.workers.candidates import (
    NGRAM_CHANCE,
    NGRAM_SIZE,
    Candidates,
    Path,
    Scoring,
    add_children,
    as_drafts,
    roots,
)
from forerun.workers.chain import MIN_SCORING_TEMPERATURE
from forerun.workers.step import Accepted

# The slope and intercept, over a match's length, of how much of a node's probability goes to the
# match's successor. Fitted for likelihood, with the example head on prompts that its target wrote.
NGRAM_WEIGHT = (0.12, -0.09)
SCORING = Scoring(MIN_SCORING_TEMPERATURE, ngram_weight=NGRAM_WEIGHT)
# A level adds about this share of the chances that n-grams leave to its nodes. With the example
# head on held-out prompts, speed is within 0.5% of its best from 0.35 to 0.6.
LEVEL_YIELD = 0.5

Expand = Callable[[Tensor, Tensor], Tensor]
"""Drafts one level. Takes its nodes' tokens [B, F], and each one's parent as an index into the
level before [B, F]. Returns the logits of their children [B, F, draft vocabulary]."""


def grow_tree(
    config: TreeDecodingConfig,
    accepted: Accepted,
    step: SpecMetadata,
    vocab: DraftVocab | None,
    root_logits: Tensor,
    expand: Expand,
) -> Drafts:
    """Expands the likeliest nodes of each level, and keeps the likeliest of all that it met.

    A child never outscores its parent and ties go to the earlier node, so those form a tree.

    Args:
        root_logits: [B, draft vocabulary], for the token after the newest.
    """
    table, history, slots = step.requests, step.history, step.slots
    batch, width = len(root_logits), min(config.tree_width, root_logits.shape[1])
    target_ids = None if vocab is None else vocab.target_ids
    frontier, lengths, temperatures = plant_tree(
        table.tokens,
        slots,
        accepted.ends,
        table.sampling.temperature,
        min_temperature=MIN_SCORING_TEMPERATURE,
        width=width,
        suffix_size=NGRAM_SIZE,
    )
    size = width + (step.draft_len - 1) * width**2
    candidates = DraftTensors(*(each.new_empty(batch, size) for each in table.waiting_drafts))

    logits, first = root_logits, 0
    for depth in range(step.draft_len):
        if depth:
            logits = expand(frontier.tokens, frontier.sources).flatten(0, 1)
        likeliest = top_tokens(logits, temperatures if depth else temperatures[::width], width)
        ngrams = None
        if getattr(config, "use_ngram_grafts", False):
            ngrams = ngram_candidates(history, slots, lengths, frontier.suffixes, NGRAM_WEIGHT)
        tokens, scores = score_children(*likeliest, frontier.scores.flatten(), target_ids, ngrams)
        frontier = add_level(candidates, first, frontier, tokens, scores)
        first += scores.numel() // batch
    kept = best_nodes(candidates.survival, min(config.max_drafts, size))
    return Drafts(*prune_tree(candidates, kept))


def grow_priced_tree(
    config: TreeDecodingConfig,
    accepted: Accepted,
    step: SpecMetadata,
    vocab: DraftVocab | None,
    root_logits: Tensor,
    expand: Expand,
) -> Drafts:
    """`grow_tree`, until a level would gain less than its price. N-grams then go on alone."""
    trees, prices = roots(config, accepted, step), step.prices
    assert isinstance(prices, Prices)
    width, size = min(config.tree_width, root_logits.shape[1]), config.max_drafts
    logits, levels = root_logits, [[""] for _ in trees]
    for depth in range(1, step.draft_len + 1):
        nodes = [
            (tree, path)
            for tree, level in zip(trees, levels, strict=True)
            for path in _padded(level, len(logits) // len(trees), None)
        ]
        add_children(nodes, logits, vocab, width, SCORING)
        above, levels = levels, [tree.best_at(depth, width) for tree in trees]
        gain = sum(
            _gain(tree, level, size, prices.draft)
            for tree, level in zip(trees, levels, strict=True)
            if depth < tree.room
        )
        if depth == step.draft_len or gain <= prices.level:
            break
        tokens_and_sources = [
            _padded([(ord(path[-1]), parents.index(path[:-1])) for path in level], width, (0, 0))
            for parents, level in zip(above, levels, strict=True)
        ]
        tokens, sources = torch.tensor(tokens_and_sources).permute(2, 0, 1).contiguous()
        logits = expand(tokens, sources).flatten(0, 1)
    for tree in trees:
        tree.scores |= tree.with_ngrams(tree.leaves(), size, prices.draft, step.draft_len)
    return as_drafts(trees, size, prices.draft)


def _gain(tree: Candidates, level: list[Path], size: int, draft_price: float) -> float:
    """The tokens that expanding those nodes should add to a tree of at most `size` drafts."""
    floor = tree.floor(size, draft_price)
    return LEVEL_YIELD * sum(
        max(tree.scores[path] - floor, 0) * (1 - NGRAM_CHANCE[tree.ngram(path)[0]])
        for path in level
    )


def _padded(items: list[Any], size: int, filler: Any) -> list[Any]:
    return items + [filler] * (size - len(items))
