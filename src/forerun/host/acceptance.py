"""What recent steps say about how many tokens a number of drafts will give."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import accumulate

import torch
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

Survival = Sequence[float]
"""One request's row of `Drafts.survival`."""


class AcceptanceModel:
    """Remembers the survival of recent full-depth drafts, and how well survival comes true.

    What runs in every step uses lists, as a few numbers take longer in tensors.
    """

    def __init__(self, needs: WorkerNeeds) -> None:
        self._max_depth, self._max_drafts = needs.max_depth, needs.max_drafts
        # Each request's survival and depths, padded to the most drafts.
        self._samples: deque[tuple[list[float], list[int]]] = deque(maxlen=REMEMBERED_REQUESTS)
        # Per bin of survival: the drafts accepted, and the summed survival of those verified.
        self._hits, self._predicted = [0.0] * BINS, [0.0] * BINS
        self._corrections = [1.0] * BINS

    @property
    def num_samples(self) -> int:
        return len(self._samples)

    def add_drafts(self, survival: Survival, parents: Sequence[int]) -> None:
        """Takes one request's rows of `Drafts` that were made at full depth."""
        depths = [0]
        for parent in parents:
            depths.append(depths[parent] + 1 if 0 <= parent < len(depths) else 1)
        spare = [0] * (self._max_drafts - len(survival))
        self._samples.append(([*survival, *spare], depths[1:] + spare))

    def add_outcomes(self, verified: Sequence[Survival], paths: Sequence[Collection[int]]) -> None:
        """Takes a step's verified drafts, with 0 for none, and the rows that it accepted."""
        kept = (1 - 1 / OUTCOME_MEMORY) ** sum(map(any, verified))
        hits = self._hits = [count * kept for count in self._hits]
        predicted = self._predicted = [total * kept for total in self._predicted]
        for survival, path in zip(verified, paths, strict=True):
            for row, chance in enumerate(survival, 1):
                if chance > 0:
                    hits[_bin(chance)] += row in path
                    predicted[_bin(chance)] += chance
        # A bin with few trials of its own errs as the others do on the whole.
        overall = (sum(hits) + 0.5) / (sum(predicted) + 0.5)
        priors = (PRIOR_TRIALS * ((index + 0.5) / BINS) ** 2 for index in range(BINS))
        self._corrections = [
            (seen + prior * overall) / (expected + prior)
            for seen, expected, prior in zip(hits, predicted, priors, strict=True)
        ]

    def gains(self, waiting: Sequence[Survival]) -> list[float]:
        """Entry n is the tokens that the likeliest n of these drafts are expected to add."""
        drafts = [pair for row in waiting for pair in zip(row, self._worth(row), strict=True)]
        drafts.sort(reverse=True)
        return [0, *accumulate(worth for survival, worth in drafts if survival > 0)]

    def forecast(self, batch: int) -> tuple[Tensor, Tensor]:
        """Replays the remembered drafts as batches, each verifying its likeliest drafts first.

        Returns:
            The numbers of verified drafts and of added tokens, each [depth, batches, budget]: entry
            [d, b, n] is for drafting d + 1 deep, with a budget of n.
        """
        groups = max(1, self.num_samples // batch)
        rows = -1 - torch.arange(groups * batch) % self.num_samples
        samples = [(chances, depths, self._worth(chances)) for chances, depths in self._samples]
        table = torch.tensor(samples, dtype=torch.float32)[rows].transpose(0, 1)
        table = table.reshape(3, groups, -1)
        survival, depths, worth = table.gather(
            2, table[0].argsort(descending=True).expand_as(table)
        )
        exists = (depths <= torch.arange(1, self._max_depth + 1)[:, None, None]) & (survival > 0)
        places = exists.cumsum(2)
        totals = torch.zeros(self._max_depth, groups, exists.shape[2] + 1)
        verified, added = (
            totals.scatter_add(2, places, values).cumsum(2)
            for values in (exists.float(), exists * worth)
        )
        return verified, added

    def _worth(self, survival: Survival) -> list[float]:
        chances = [min(chance * self._corrections[_bin(chance)], 1) for chance in survival]
        return chances[:1] + [chance * LATER_DRAFT_WORTH for chance in chances[1:]]


def _bin(survival: float) -> int:
    return int(survival**0.5 * BINS) if 0 <= survival < 1 else BINS - 1
