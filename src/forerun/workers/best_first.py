"""Growing a draft model's tree only as far as it pays, in a step that may read its tensors.

Each pass expands the likeliest nodes of any depth. N-gram candidates below them go into the same
pass, so text that is being copied takes one pass and not one for each token.
"""

from itertools import accumulate

import torch
from torch import Tensor

from forerun.drafters import DraftModel
from forerun.host import Drafts, Prices, RowLayout, TreeMask
from forerun.workers.candidates import Candidates, Path, Scoring, add_children, as_drafts, roots
from forerun.workers.drafting import DraftStep

# These are fitted for likelihood, with SmolLM2's 135M model on the greedy text of its 1.7B. A whole
# model knows how to copy, so an n-gram adds little.
SCORING = Scoring(temperature=0.75, ngram_boost=0.5)
# A pass adds about this share of its nodes' chances, less what they displace: a node's children may
# all be wrong, and a run that is cut short gives the next step an easy start.
PASS_YIELD = 0.65
# A pass has room for nodes down to this fraction of a useful chance: an n-gram candidate that
# proves right is then worth far more than was thought.
LONG_SHOT = 0.3
# The first pass takes the root's n-gram candidates down to this chance.
MIN_FIRST_CHANCE = 0.2

Cells = dict[Path, list[int]]
"""For each expanded node, where the drafter's caches hold its path, from after the root's cell."""


def grow_best_first(step: DraftStep, drafter: DraftModel, unseen_from: Tensor) -> Drafts | None:
    """Catches the drafter up, and adds passes while their gain exceeds `step.spec.prices`.

    Args:
        unseen_from: [B], the first position that the drafter's caches lack.
    """
    config, depth, prices = step.config, step.draft_len, step.spec.prices
    assert isinstance(prices, Prices)
    starts, width = unseen_from.tolist(), config.tree_width
    if min(starts) >= drafter.max_positions:
        return None
    trees = roots(config, step.accepted, step.spec, drafter.max_positions)
    cells: list[Cells] = [{} for _ in trees]
    nodes = [_next_nodes(tree, {}, depth, MIN_FIRST_CHANCE, depth) for tree in trees]
    _run_pass(step, drafter, trees, cells, nodes, starts)
    for _ in range(1, depth):
        # A node is no use if its children couldn't displace any of the tree so far.
        floors = [tree.floor(config.max_drafts, prices.draft) for tree in trees]
        nodes = [
            _next_nodes(tree, own, width, floor * LONG_SHOT, depth)
            for tree, own, floor in zip(trees, cells, floors, strict=True)
        ]
        gain = sum(
            max(chance - floor, 0) * (len(path) < tree.room)
            for tree, each, floor in zip(trees, nodes, floors, strict=True)
            for path, chance in each.items()
        )
        if PASS_YIELD * gain <= prices.level or not all(nodes):
            break
        _run_pass(step, drafter, trees, cells, nodes)
    return as_drafts(trees, config.max_drafts, prices.draft)


def _next_nodes(
    tree: Candidates, cells: Cells, count: int, floor: float, max_depth: int
) -> dict[Path, float]:
    """The likeliest nodes to expand. A request with no use for more still has one, if it can."""
    is_open = [path for path in tree.scores if path not in cells and len(path) < max_depth]
    useful = [path for path in is_open if len(path) < tree.room]
    return tree.with_ngrams(useful or is_open[:1], count, floor, min(max_depth, tree.room) - 1)


def _run_pass(
    step: DraftStep,
    drafter: DraftModel,
    trees: list[Candidates],
    cells: list[Cells],
    nodes: list[dict[Path, float]],
    unseen_from: list[int] | None = None,
) -> None:
    """Expands each request's `nodes`. The first pass has the unseen tokens in front of them."""
    tokens: list[int] = []
    logit_rows: list[int] = []
    positions, starts, counts = [], [], []
    for index, (tree, own, paths) in enumerate(zip(trees, cells, nodes, strict=True)):
        root = len(tree.text) - 1
        starts.append(unseen_from[index] if unseen_from else root + len(own))
        unseen = tree.text[starts[-1] : root]
        tokens += map(ord, unseen + "".join(path[-1:] or tree.text[-1] for path in paths))
        positions += [*range(starts[-1], root), *(root + len(path) for path in paths)]
        counts.append(len(unseen) + len(paths))
        logit_rows += range(len(tokens) - len(paths), len(tokens))
        for path in paths:
            own[path] = [*own[path[:-1]], len(own) - 1] if path else []
    owned = [(tree, path) for tree, paths in zip(trees, nodes, strict=True) for path in paths]
    mask = None
    if not unseen_from:
        columns = range(max(map(len, cells)))
        paths_cells = (own[path] for own, paths in zip(cells, nodes, strict=True) for path in paths)
        ancestors = [[column in each for column in columns] for each in paths_cells]
        mask = TreeMask(step.accepted.ends + 1, torch.tensor(ancestors))
    offsets = torch.tensor([0, *accumulate(counts)])
    step.attn.layout = RowLayout(
        step.slots, offsets, torch.tensor(starts), tuple(counts), len(tokens), mask
    )
    inputs = torch.tensor(tokens), torch.tensor(positions), step.attn, torch.tensor(logit_rows)
    add_children(owned, drafter(*inputs), None, step.config.tree_width, SCORING)
