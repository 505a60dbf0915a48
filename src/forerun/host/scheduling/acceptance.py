"""What recent steps say about how many tokens a number of drafts will give."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host.protocols import WorkerNeeds

REMEMBERED_REQUESTS = 128
# Outcomes are forgotten over about this many requests' steps.
OUTCOME_MEMORY = 512
BINS = 12
# How many trials the drafter's own estimate is worth, against those that were seen.
PRIOR_TRIALS = 8.0
# Easy tokens come in runs. A run that is cut short gives the next step an easy start, so a draft
# past the first adds less than its own chance.
LATER_DRAFT_WORTH = 0.88


class Sample(NamedTuple):
    """One request's rows of `Drafts`, and the `draft_len` that made them."""

    survival: list[float]
    parents: list[int]
    draft_len: int


class AcceptanceModel:
    """Remembers the survival of recent drafts, and how well survival comes true.

    What learns from every step uses lists, as a few numbers take longer in tensors.
    """

    def __init__(self, needs: WorkerNeeds) -> None:
        self._max_depth, self._max_drafts = needs.max_depth, needs.max_drafts
        # Each request's survival and depths, padded to the most drafts, and its `draft_len`.
        self._samples: deque[tuple[list[float], list[int], int]] = deque(maxlen=REMEMBERED_REQUESTS)
        # Per depth, over the samples that reached it: the survival there, and one level above.
        self._masses = [(0.0, 0.0)] * (needs.max_depth + 1)
        # Per bin of survival: the drafts accepted, and the summed survival of those verified.
        self._hits, self._predicted = [0.0] * BINS, [0.0] * BINS

    @property
    def num_samples(self) -> int:
        return len(self._samples)

    def add_drafts(self, sample: Sample) -> None:
        depths, masses = [0], [0.0] * (sample.draft_len + 1)
        for chance, parent in zip(sample.survival, sample.parents, strict=True):
            above = depths[parent] if 0 <= parent < len(depths) else 0
            depths.append(min(above + 1, sample.draft_len))
            masses[depths[-1]] += chance
        kept = 1 - 1 / REMEMBERED_REQUESTS
        for depth in range(2, sample.draft_len + 1):
            own, upper = self._masses[depth]
            self._masses[depth] = kept * own + masses[depth], kept * upper + masses[depth - 1]
        spare = [0] * (self._max_drafts - len(sample.survival))
        self._samples.append(([*sample.survival, *spare], depths[1:] + spare, sample.draft_len))

    def add_outcomes(
        self, verified: Sequence[Sequence[float]], paths: Sequence[Collection[int]]
    ) -> None:
        """Takes the survival of a step's drafts, 0 if unverified, and the rows that it accepted."""
        kept = (1 - 1 / OUTCOME_MEMORY) ** sum(map(any, verified))
        self._hits = [count * kept for count in self._hits]
        self._predicted = [total * kept for total in self._predicted]
        for survival, path in zip(verified, paths, strict=True):
            for row, chance in enumerate(survival, 1):
                if chance > 0:
                    index = min(int(min(chance, 1) ** 0.5 * BINS), BINS - 1)
                    self._hits[index] += row in path
                    self._predicted[index] += chance

    def forecast(self, batch: int) -> tuple[Tensor, Tensor]:
        """Replays the remembered drafts as batches, each verifying its likeliest drafts first.

        Returns:
            The mean numbers of verified drafts and of added tokens, each [depth, budget]: entry
            [d, n] is for drafting d + 1 deep, with a budget of n.
        """
        groups = max(1, self.num_samples // batch)
        rows = -1 - torch.arange(groups * batch) % self.num_samples
        survival, depths = self._at_full_depth()
        table = torch.stack([survival, depths, self._worth(survival)])[:, rows].view(3, groups, -1)
        order = table[0].argsort(descending=True)
        survival, depths, worth = table.gather(2, order.expand_as(table))
        exists = (depths <= torch.arange(1, self._max_depth + 1)[:, None, None]) & (survival > 0)
        places = exists.cumsum(2)
        totals = survival.new_zeros(self._max_depth, groups, exists.shape[2] + 1)
        verified, added = (
            totals.scatter_add(2, places, values).mean(1).cumsum(1)
            for values in (exists.float(), exists * worth)
        )
        return verified, added

    def _at_full_depth(self) -> tuple[Tensor, Tensor]:
        """Each sample's survival and depths, [samples, drafts], as if drafted at full depth.

        Below its last level, survival falls as it did in the samples that went deeper.
        """
        survival, depths, reached = (
            torch.tensor(each, dtype=torch.float32) for each in zip(*self._samples, strict=True)
        )
        falls = torch.tensor([min(own / (upper + 1e-6), 1) for own, upper in self._masses])
        levels = torch.arange(len(falls))
        is_below = levels > reached[:, None]
        shares = falls.where(is_below, 1).cumprod(1) * is_below
        guessed = shares[..., None] * (survival * (depths == reached[:, None]))[:, None]
        # Level 0 is never below, so its place is free for the drafts that were really made.
        guessed[:, 0] = survival
        guessed_depths = F.pad(depths[:, None], (0, 0, 0, self._max_depth)) + levels[:, None]
        likeliest = guessed.flatten(1).topk(self._max_drafts)
        return likeliest.values, guessed_depths.flatten(1).gather(1, likeliest.indices)

    def _worth(self, survival: Tensor) -> Tensor:
        """The tokens that each of the drafts [B, N] should add, if it is verified."""
        # A bin with few trials of its own errs as the others do on the whole.
        overall = (sum(self._hits) + 0.5) / (sum(self._predicted) + 0.5)
        priors = (PRIOR_TRIALS * ((index + 0.5) / BINS) ** 2 for index in range(BINS))
        corrections = [
            (seen + prior * overall) / (expected + prior)
            for seen, expected, prior in zip(self._hits, self._predicted, priors, strict=True)
        ]
        bins = (survival.sqrt() * BINS).long().clamp(0, BINS - 1)
        chances = (survival * survival.new_tensor(corrections)[bins]).clamp(max=1)
        chances[:, 1:] *= LATER_DRAFT_WORTH
        return chances
