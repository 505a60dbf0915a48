"""A tree's candidates as Python objects, for a step that has `Prices` and so may read its tensors.

A few dozen nodes take less time in a dict than in tensors, and the tree can stop when it likes.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.host import Drafts, SpecMetadata
from forerun.kernels.tree import top_tokens
from forerun.kernels.verify import DraftVocab
from forerun.kernels.verify.noise import BLOCK, Stream
from forerun.kernels.verify.torch_backend.distribution import Options
from forerun.kernels.verify.torch_backend.noise import clocks
from forerun.workers.step import Accepted

NGRAM_SIZE = 8
# An n-gram candidate's chance until a drafter has judged it, by the length of its match. Fitted for
# likelihood on the greedy text of SmolLM2-1.7B.
NGRAM_CHANCE = (0.0, 0.22, 0.5, 0.62, 0.66, 0.68, 0.7, 0.75, 0.88)
# A node's children come from this many of its likeliest tokens.
CANDIDATES = 16

Path = str
"""Tokens as characters, so that `str` does the searching."""


class Scoring(NamedTuple):
    """How a drafter's logits and an n-gram candidate become chances.

    Attributes:
        ngram_boost: What the candidate adds to its logit.
        ngram_weight: The slope and intercept, over its match's length, of the share of its parent's
            chance that it gets besides.
    """

    temperature: float
    ngram_boost: float = 0.0
    ngram_weight: tuple[float, float] = (0.0, 0.0)


@dataclass(eq=False)
class Candidates:
    """One request's. A node is its path from the newest token.

    Attributes:
        scores: Each node's chance of being accepted. Parents precede their children.
        room: How many drafts on one path the request has any use for.
        noise: If the request samples: for each depth, the logarithms of the target's clocks.
    """

    text: Path
    scores: dict[Path, float]
    room: int
    temperature: float
    noise: list[list[float]] | None
    uses_ngrams: bool

    def ngram(self, path: Path) -> tuple[int, Path]:
        """The length of the longest match for a node's last tokens, and what followed it last."""
        text, found = self.text + path, (0, "")
        end = len(text) - 1
        # A longer match is also a shorter one, so it ends no later.
        for size in range(1, min(NGRAM_SIZE, len(text)) * self.uses_ngrams + 1):
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            end = start + size
            found = size, text[end]
        return found

    def with_ngrams(
        self, paths: Iterable[Path], count: int, floor: float, max_depth: int
    ) -> dict[Path, float]:
        """The likeliest of those nodes and of the n-gram candidates below them, with their chances.

        Past the first, all reach `floor`.
        """
        heap = sorted((-self.scores[path], path) for path in paths)
        chosen: dict[Path, float] = {}
        while heap and len(chosen) < count and (not chosen or -heap[0][0] >= floor):
            negated, path = heapq.heappop(heap)
            chosen[path] = -negated
            matched, token = self.ngram(path)
            if matched and len(path) < min(max_depth, self.room):
                heapq.heappush(heap, (negated * NGRAM_CHANCE[matched], path + token))
        return chosen

    def expand(
        self, path: Path, logits: dict[Path, float], mass: float, width: int, scoring: Scoring
    ) -> None:
        """Adds children from a node's likeliest tokens, which share that much of its chance."""
        matched, guess = self.ngram(path)
        if guess in logits:
            logits[guess] += scoring.ngram_boost
        if self.noise is not None:
            logits = _as_drawn(logits, self.temperature, self.noise[len(path)])
        ranked = sorted(logits, key=logits.__getitem__, reverse=True)
        best = logits[ranked[0]] if ranked else 0
        weights = {t: math.exp((logits[t] - best) / scoring.temperature) for t in ranked}
        chance = self.scores[path] * (len(path) < self.room)
        slope, intercept = scoring.ngram_weight
        copied = max(slope * matched + intercept, 0)
        unit = (1 - copied) * min(mass, 1) / max(sum(weights.values()), 1)
        # The n-gram candidate may be in this same pass, so it gets a score however low.
        self.scores |= {
            path + token: chance * min(unit * weights.get(token, 0) + copied * (token == guess), 1)
            for token in ranked[:width] + list(guess)
        }

    def best_at(self, depth: int, count: int) -> list[Path]:
        level = [path for path in self.scores if len(path) == depth]
        return sorted(level, key=self.scores.__getitem__, reverse=True)[:count]

    def leaves(self) -> set[Path]:
        return self.scores.keys() - {path[:-1] for path in self.scores}

    def likeliest(self, size: int, floor: float) -> list[Path]:
        """The root, and then at most `size` nodes. The sort is stable, so they form a tree."""
        ranked = sorted(self.scores, key=self.scores.__getitem__, reverse=True)[: size + 1]
        return [path for path in ranked if not path or self.scores[path] > floor]

    def floor(self, size: int, price: float) -> float:
        """The chance that a new node must beat, to pay and to displace one of `size` others."""
        kept = self.likeliest(size, price)
        return self.scores[kept[-1]] if len(kept) > size else price


def roots(
    config: Any, accepted: Accepted, step: SpecMetadata, max_positions: float = math.inf
) -> list[Candidates]:
    """Each request's tree before it has any draft. None may pass the drafter's `max_positions`."""
    table, slots, ends = step.requests, step.slots, accepted.ends
    temperatures, noise = table.sampling.temperature[slots].tolist(), None
    # A host's own sampler has its own noise.
    if any(temperatures) and step.verdict is None:
        positions = ends[:, None] + 1 + torch.arange(step.draft_len)
        keys = Options.of(table.sampling, slots).key
        noise = clocks(keys, positions, Stream.TARGET, table.vocab_size).log_()
    may_draft = (accepted.lengths > 0) & (ends + step.draft_len <= max_positions)
    # A step emits one token more than it accepts.
    rooms = ((table.length_limits[slots] - ends - 2) * may_draft).tolist()
    return [
        Candidates(
            text="".join(map(chr, table.tokens[slot, : end + 1].tolist())),
            scores={"": 1.0},
            room=rooms[index],
            temperature=temperatures[index],
            noise=noise[index].tolist() if noise is not None and temperatures[index] else None,
            uses_ngrams=getattr(config, "use_ngram_grafts", False),
        )
        for index, (slot, end) in enumerate(zip(slots.tolist(), ends.tolist(), strict=True))
    ]


def add_children(
    nodes: Sequence[tuple[Candidates, Path | None]],
    logits: Tensor,
    vocab: DraftVocab | None,
    width: int,
    scoring: Scoring,
) -> None:
    """Gives each node children from its row of `logits` [N, draft vocabulary]. None is padding."""
    count = min(max(CANDIDATES, width), logits.shape[1])
    temperatures = torch.tensor([max(tree.temperature, scoring.temperature) for tree, _ in nodes])
    columns, chances = top_tokens(logits, temperatures, count)
    tokens = columns if vocab is None else vocab.target_ids[columns]
    found = tokens, logits.gather(1, columns), chances.sum(1)
    for (tree, path), ids, values, mass in zip(nodes, *(t.tolist() for t in found), strict=True):
        if path is not None:
            finite = {chr(t): v for t, v in zip(ids, values, strict=True) if math.isfinite(v)}
            tree.expand(path, finite, mass, width, scoring)


def as_drafts(trees: list[Candidates], size: int, floor: float) -> Drafts:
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
