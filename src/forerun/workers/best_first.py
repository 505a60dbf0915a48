"""Growing a draft model's tree only as far as it pays, in a step that may read its tensors.

Each pass expands the likeliest nodes of any depth. N-gram candidates below them go into the same
pass, so text that is being copied takes one pass and not one for each token.
"""

import heapq
import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from forerun.drafters import DraftModel
from forerun.host import Drafts, Prices, RowLayout, TreeMask
from forerun.kernels.tree import top_tokens
from forerun.kernels.verify.noise import BLOCK, Stream
from forerun.kernels.verify.torch_backend.distribution import Options
from forerun.kernels.verify.torch_backend.noise import clocks
from forerun.workers.drafting import DraftStep
from forerun.workers.tree import NGRAM_SIZE

# These are fitted for likelihood, with SmolLM2's 135M model on the greedy text of its 1.7B.
SCORING_TEMPERATURE = 0.75
# An n-gram candidate's chance until the drafter has judged it, by the length of its match.
NGRAM_CHANCE = (0.0, 0.22, 0.5, 0.62, 0.66, 0.68, 0.7, 0.75, 0.88)
# What it adds to its logit then. A whole model knows how to copy, so that is little.
NGRAM_BOOST = 0.5
# A pass adds about this share of its nodes' chances, less what they displace: a node's children may
# all be wrong, and a run that is cut short gives the next step an easy start.
PASS_YIELD = 0.65
# A pass has room for nodes down to this fraction of a useful chance: an n-gram candidate that
# proves right is then worth far more than was thought.
LONG_SHOT = 0.3
# The first pass takes the root's n-gram candidates down to this chance.
MIN_FIRST_CHANCE = 0.2
# A node's children come from this many of its likeliest tokens.
CANDIDATES = 16

Path = str
"""Tokens as characters, so that `str` does the searching."""


@dataclass
class _Tree:
    """One request's candidates. A node is its path from the newest token.

    Attributes:
        scores: Each node's chance of being accepted. Parents precede their children.
        cells: For each expanded node, where the drafter's caches hold its path, counted from the
            cell after the root's.
        room: How many drafts on one path the request has any use for.
        noise: If the request samples: for each depth, the logarithms of the target's clocks.
    """

    text: Path
    scores: dict[Path, float]
    room: int
    temperature: float
    noise: list[list[float]] | None
    uses_ngrams: bool
    cells: dict[Path, list[int]] = field(default_factory=dict)

    def ngram(self, path: Path) -> tuple[int, Path]:
        """The length of the longest match for a node's last tokens, and what followed it last."""
        text = self.text + path
        for size in range(min(NGRAM_SIZE, len(text)) * self.uses_ngrams, 0, -1):
            if (start := text.rfind(text[-size:], 0, -1)) >= 0:
                return size, text[start + size]
        return 0, ""

    def next_nodes(self, count: int, floor: float, max_depth: int) -> dict[Path, float]:
        """The likeliest nodes to expand, with their chances. Past the first, all reach `floor`."""
        is_open = (path for path in self.scores if path not in self.cells and len(path) < max_depth)
        heap = sorted((-self.scores[p] * (len(p) < self.room), p) for p in is_open)
        chosen: dict[Path, float] = {}
        while heap and len(chosen) < count and (not chosen or -heap[0][0] >= floor):
            negated, path = heapq.heappop(heap)
            chosen[path] = -negated
            matched, token = self.ngram(path)
            if matched and len(path) + 1 < min(max_depth, self.room):
                heapq.heappush(heap, (negated * NGRAM_CHANCE[matched], path + token))
        return chosen

    def place(self, path: Path) -> None:
        self.cells[path] = [*self.cells[path[:-1]], len(self.cells) - 1] if path else []

    def expand(self, path: Path, logits: dict[Path, float], mass: float, width: int) -> None:
        """Adds children from a node's likeliest tokens, which share that much of its chance."""
        _, guess = self.ngram(path)
        if guess in logits:
            logits[guess] += NGRAM_BOOST
        if self.noise is not None:
            logits = _as_drawn(logits, self.temperature, self.noise[len(path)])
        ranked = sorted(logits, key=logits.__getitem__, reverse=True)
        best = logits[ranked[0]] if ranked else 0
        weights = {t: math.exp((logits[t] - best) / SCORING_TEMPERATURE) for t in ranked}
        unit = self.scores[path] * min(mass, len(path) < self.room) / max(sum(weights.values()), 1)
        # The n-gram candidate may be in this same pass, so it gets a score however low.
        for token in ranked[:width] + list(guess):
            self.scores[path + token] = unit * weights.get(token, 0)

    def likeliest(self, size: int, floor: float) -> list[Path]:
        """The root, and then at most `size` nodes. The sort is stable, so they form a tree."""
        ranked = sorted(self.scores, key=self.scores.__getitem__, reverse=True)[: size + 1]
        return [path for path in ranked if not path or self.scores[path] > floor]


def _as_drawn(
    logits: dict[Path, float], temperature: float, noise: list[float]
) -> dict[Path, float]:
    """Logits whose best token is the one that the target would draw, if they were its own."""
    blocks: dict[int, list[Path]] = {}
    for token in logits:
        blocks.setdefault(ord(token) // BLOCK, []).append(token)
    drawn: dict[Path, float] = {}
    for block, tokens in blocks.items():
        best = max(logits[token] for token in tokens)
        total = sum(math.exp((logits[token] - best) / temperature) for token in tokens)
        of_block = best + temperature * (math.log(total) - noise[BLOCK + block])
        lanes = {token: logits[token] - temperature * noise[ord(token) % BLOCK] for token in tokens}
        winner = max(lanes.values())
        drawn |= {token: of_block + lane - winner for token, lane in lanes.items()}
    return drawn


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
    trees = _roots(step, drafter)
    nodes = [tree.next_nodes(depth, MIN_FIRST_CHANCE, depth) for tree in trees]
    _run_pass(step, drafter, trees, nodes, starts)
    for _ in range(1, depth):
        # A node is no use if its children couldn't displace any of the tree so far.
        kept = [tree.likeliest(config.max_drafts, prices.draft) for tree in trees]
        floors = [
            tree.scores[paths[-1]] if len(paths) > config.max_drafts else prices.draft
            for tree, paths in zip(trees, kept, strict=True)
        ]
        nodes = [
            t.next_nodes(width, floor * LONG_SHOT, depth)
            for t, floor in zip(trees, floors, strict=True)
        ]
        chances = zip(nodes, floors, strict=True)
        gain = sum(max(one - floor, 0) for each, floor in chances for one in each.values())
        if PASS_YIELD * gain <= prices.level or not all(nodes):
            break
        _run_pass(step, drafter, trees, nodes)
    return _drafts(trees, config.max_drafts, prices.draft)


def _roots(step: DraftStep, drafter: DraftModel) -> list[_Tree]:
    table, slots, ends = step.spec.requests, step.slots, step.accepted.ends
    temperatures, noise = table.sampling.temperature[slots].tolist(), None
    # A host's own sampler has its own noise.
    if any(temperatures) and step.spec.verdict is None:
        positions = ends[:, None] + 1 + torch.arange(step.draft_len)
        keys = Options.of(table.sampling, slots).key
        noise = clocks(keys, positions, Stream.TARGET, table.vocab_size).log_()
    may_draft = (step.accepted.lengths > 0) & (ends + step.draft_len <= drafter.max_positions)
    # A step emits one token more than it accepts.
    rooms = ((table.length_limits[slots] - ends - 2) * may_draft).tolist()
    return [
        _Tree(
            text="".join(map(chr, table.tokens[slot, : end + 1].tolist())),
            scores={"": 1.0},
            room=rooms[index],
            temperature=temperatures[index],
            noise=noise[index].tolist() if noise is not None and temperatures[index] else None,
            uses_ngrams=step.config.use_ngram_grafts,
        )
        for index, (slot, end) in enumerate(zip(slots.tolist(), ends.tolist(), strict=True))
    ]


def _run_pass(
    step: DraftStep,
    drafter: DraftModel,
    trees: list[_Tree],
    nodes: list[dict[Path, float]],
    unseen_from: list[int] | None = None,
) -> None:
    """Expands each request's `nodes`. The first pass has the unseen tokens in front of them."""
    tokens: list[int] = []
    logit_rows: list[int] = []
    positions, starts, counts = [], [], []
    for index, (tree, paths) in enumerate(zip(trees, nodes, strict=True)):
        root = len(tree.text) - 1
        starts.append(unseen_from[index] if unseen_from else root + len(tree.cells))
        unseen = tree.text[starts[-1] : root]
        tokens += map(ord, unseen + "".join(path[-1:] or tree.text[-1] for path in paths))
        positions += [*range(starts[-1], root), *(root + len(path) for path in paths)]
        counts.append(len(unseen) + len(paths))
        logit_rows += range(len(tokens) - len(paths), len(tokens))
        for path in paths:
            tree.place(path)
    owned = [(tree, path) for tree, paths in zip(trees, nodes, strict=True) for path in paths]
    mask = None
    if not unseen_from:
        cells = range(max(len(tree.cells) for tree in trees))
        ancestors = [[cell in tree.cells[path] for cell in cells] for tree, path in owned]
        mask = TreeMask(step.accepted.ends + 1, torch.tensor(ancestors))
    offsets = torch.tensor([0, *accumulate(counts)])
    step.attn.layout = RowLayout(
        step.slots, offsets, torch.tensor(starts), tuple(counts), len(tokens), mask
    )
    inputs = torch.tensor(tokens), torch.tensor(positions), step.attn, torch.tensor(logit_rows)
    logits = drafter(*inputs)
    count = min(max(CANDIDATES, step.config.tree_width), logits.shape[1])
    temperatures = torch.tensor([max(tree.temperature, SCORING_TEMPERATURE) for tree, _ in owned])
    columns, chances = top_tokens(logits, temperatures, count)
    found = columns, logits.gather(1, columns), chances.sum(1)
    rows = zip(owned, *(each.tolist() for each in found), strict=True)
    for (tree, path), candidates, values, mass in rows:
        finite = {chr(t): v for t, v in zip(candidates, values, strict=True) if math.isfinite(v)}
        tree.expand(path, finite, mass, step.config.tree_width)


def _drafts(trees: list[_Tree], size: int, floor: float) -> Drafts:
    kept = [tree.likeliest(size, floor) for tree in trees]
    longest = max(map(len, kept))
    rows = [
        [(ord(path[-1]), paths.index(path[:-1]), tree.scores[path]) for path in paths[1:]]
        + [(-1, 0, 0.0)] * (longest - len(paths))
        for tree, paths in zip(trees, kept, strict=True)
    ]
    table = torch.tensor(rows, dtype=torch.float64).view(len(trees), longest - 1, 3)
    tokens, parents, survival = table.unbind(2)
    return Drafts(tokens.long(), parents.long(), survival.float())
