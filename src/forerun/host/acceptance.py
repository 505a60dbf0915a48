"""What recent steps say about how many tokens a number of drafts will give."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host.protocols import WorkerNeeds
from forerun.kernels.tree import tree_ancestors

REMEMBERED_REQUESTS = 128
# Outcomes are forgotten over about this many requests' steps.
OUTCOME_MEMORY = 512
BINS = 12
# How many trials the drafter's own estimate is worth, against those that were seen.
PRIOR_TRIALS = 8.0
# Easy tokens come in runs. A run that is cut short gives the next step an easy start, so a draft
# past the first adds less than its own chance.
DEEP_DRAFT_WORTH = 0.88


class AcceptanceModel:
    """Remembers the survival of recent full-depth drafts, and how well survival comes true.

    All its tensors are on the CPU.
    """

    def __init__(self, needs: WorkerNeeds) -> None:
        self._max_depth = needs.max_depth
        self._survival = torch.empty(0, needs.max_drafts)
        self._depths = torch.empty(0, needs.max_drafts, dtype=torch.long)
        # Per bin of survival: drafts verified, drafts accepted, and their summed survival.
        self._outcomes = torch.zeros(3, BINS)

    @property
    def num_samples(self) -> int:
        return len(self._survival)

    def add_drafts(self, survival: Tensor, parents: Tensor) -> None:
        """Takes those fields [B, N] of `Drafts` that were made at full depth."""
        spare = (0, self._survival.shape[1] - survival.shape[1])
        depths = tree_ancestors(parents - 1, self._max_depth).sum(2)
        self._survival = torch.cat([self._survival, F.pad(survival, spare)])
        self._survival = self._survival[-REMEMBERED_REQUESTS:]
        self._depths = torch.cat([self._depths, F.pad(depths, spare)])[-REMEMBERED_REQUESTS:]

    def add_outcomes(self, survival: Tensor, accepted: Tensor) -> None:
        """Takes the `survival` [B, N] of verified drafts, 0 for none, and which were `accepted`."""
        verified = survival > 0
        seen = torch.stack([verified, accepted & verified, survival]).flatten(1)
        self._outcomes *= (1 - 1 / OUTCOME_MEMORY) ** int(verified.any(1).sum())
        self._outcomes.index_add_(1, _bins(survival).flatten(), seen)

    def forecast(self, batch: int) -> tuple[Tensor, Tensor]:
        """Replays the remembered drafts as batches, each verifying its likeliest drafts first.

        Returns:
            The expected numbers of verified and of accepted drafts, each [depth, budget]: entry
            [d, n] is for drafting d + 1 deep, with a budget of n + 1.
        """
        groups = max(1, self.num_samples // batch)
        rows = -1 - torch.arange(groups * batch) % self.num_samples
        survival, order = self._survival[rows].view(groups, -1).sort(descending=True)
        depths = self._depths[rows].view(groups, -1).gather(1, order)
        chances = self._calibrated(survival) * torch.where(depths > 1, DEEP_DRAFT_WORTH, 1)

        exists = (depths <= torch.arange(1, self._max_depth + 1)[:, None, None]) & (survival > 0)
        places = (exists.cumsum(2) - 1).clamp(min=0)
        verified, accepted = (
            torch.zeros(exists.shape).scatter_add(2, places, values).mean(1).cumsum(1)
            for values in (exists.float(), exists * chances)
        )
        return verified, accepted

    def _calibrated(self, survival: Tensor) -> Tensor:
        trials, hits, predicted = self._outcomes
        # A bin with few trials of its own errs as the others do on the whole.
        overall = (hits.sum() + 1) / (predicted.sum() + 1)
        bins = _bins(survival)
        typical = (predicted / trials.clamp(min=1e-6))[bins].clamp(min=1e-6)
        seen = hits[bins] * (survival / typical).clamp(max=2)
        return ((seen + PRIOR_TRIALS * overall * survival) / (trials[bins] + PRIOR_TRIALS)).clamp(
            max=1
        )


def _bins(survival: Tensor) -> Tensor:
    return (survival.sqrt() * BINS).long().clamp(0, BINS - 1)
