"""How deep to draft and how many drafts to verify, for the most tokens per second."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.config import DecodingConfig
from forerun.host.acceptance import AcceptanceModel, Sample
from forerun.host.protocols import WorkerNeeds
from forerun.host.ranks import Ranks
from forerun.host.step import Phase, SpecMetadata, StepShape, WorkerOutput

StepCost = Callable[[int, int, int], float]
"""The time of a step, in any unit, from its requests, its verified drafts and its draft depth.
With neither drafts nor depth, it is that of plain decoding."""

# Drafting stays at full depth until this many requests' drafts have been seen.
MIN_SAMPLES = 16
REPLAN_STEPS = 32
# This share of the time goes on finding out whether more drafts would now pay.
PROBE_SHARE = 0.01
PROBE_DRAFTS = 4


class DraftPlan(NamedTuple):
    """`plan_step`'s arguments of the same names."""

    draft_len: int
    draft_budget: int | None


class _Choice(NamedTuple):
    """What pays best at one batch size, and its tokens per unit of time."""

    depth: int
    budget: int
    rate: float


class DraftScheduler:
    """Call `plan` before each step, and `observe` after it.

    Under `rejection` and `block`, a budget comes only from drafts that have been judged already.
    One that looked at the waiting drafts would depend on the tokens that it admits, which biases
    those methods. Under `match`, no choice of drafts can change a token.

    Args:
        cost: Needed if `is_adaptive(config, needs)`.
        ranks: If given, each of them gets the first one's plan.
    """

    def __init__(
        self,
        config: DecodingConfig,
        needs: WorkerNeeds,
        cost: StepCost | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        if cost is None and self.is_adaptive(config, needs):
            raise ValueError("adaptive_draft_len needs a step cost")
        self._cost = cost if self.is_adaptive(config, needs) else None
        self._max_depth, self._max_drafts, self._ranks = needs.max_depth, needs.max_drafts, ranks
        self._may_see_drafts = config.method == "match"
        self._schedule = config.draft_len_schedule
        if config.max_concurrency is not None:
            self._schedule = {config.max_concurrency: needs.max_depth}
        self._model = AcceptanceModel(needs)
        self._choices: dict[tuple[int, bool], _Choice] = {}
        self._steps_observed = 0
        # The last step's drafts, by slot.
        self._unjudged: dict[int, Sample] = {}
        self._probe_credit, self._is_probing = 0.0, False

    @staticmethod
    def is_adaptive(config: DecodingConfig, needs: WorkerNeeds) -> bool:
        is_manual = config.draft_len_schedule is not None or config.max_concurrency is not None
        return config.adaptive_draft_len and needs.max_depth > 0 and not is_manual

    def plan(self, batch: int, waiting: Tensor | None = None) -> DraftPlan:
        """The plan for a step of that many requests.

        Args:
            waiting: [batch, drafts] on the CPU, those requests' rows of `draft_survival`, if the
                host can read them without a wait. The budget then suits these very drafts, where
                that is lossless.
        """
        if self._schedule is not None:
            sizes = [size for size in self._schedule if size >= batch]
            depth = self._schedule[min(sizes)] if sizes else 0
            return DraftPlan(depth, None if depth else 0)
        if self._cost is None:
            return DraftPlan(self._max_depth, None)
        plan = self._adapt(batch, self._cost, waiting if self._may_see_drafts else None)
        return self._ranks.share(plan) if self._ranks else plan

    def observe(self, step: SpecMetadata | StepShape, output: WorkerOutput) -> None:
        """Learns from a finished step. This reads from the device."""
        if self._cost is None or step.defers:
            return
        if has_verified := output.verified_drafts.tokens.shape[1] > 0:
            self._model.add_outcomes(output.verified_drafts.survival.tolist(), output.path.tolist())
        for work in step.work:
            if work.slot in self._unjudged:
                self._model.add_drafts(self._unjudged[work.slot])
        self._unjudged = {}
        if step.draft_len:
            drafts = output.next_drafts
            rows = zip(step.work, drafts.survival.tolist(), drafts.parents.tolist(), strict=False)
            self._unjudged = {
                work.slot: Sample(survival, parents, step.draft_len)
                for work, survival, parents in rows
                if work.phase >= Phase.LAST_CHUNK
            }

        self._steps_observed += 1
        count = self._steps_observed
        # Often at first, and after each probe from plain decoding, whose steps aren't counted.
        is_idle = any(not choice.depth for choice in self._choices.values())
        if count % REPLAN_STEPS == 0 or count < MIN_SAMPLES or (is_idle and has_verified):
            self._choices.clear()

    def _adapt(self, batch: int, cost: StepCost, waiting: Tensor | None) -> DraftPlan:
        if not self._model.num_samples:
            return DraftPlan(self._max_depth, max(batch, PROBE_DRAFTS))

        key = batch, waiting is not None
        if key not in self._choices:
            self._choices[key] = self._search(batch, cost, sees_drafts=waiting is not None)
        depth, usual_budget, rate = self._choices[key]
        budget = usual_budget
        if waiting is not None and (depth or self._unjudged):
            gains = self._model.gains(waiting)
            budgets = _candidate_budgets(int(waiting.count_nonzero()), batch)
            budget = max(budgets, key=lambda n: gains[n] - rate * cost(batch, n, max(depth, 1)))

        # A probe drafts at full depth, and its next step verifies more than is thought to pay.
        usual = cost(batch, usual_budget, depth)
        self._probe_credit += usual * PROBE_SHARE
        generous = _round_budget(usual_budget + max(PROBE_DRAFTS, usual_budget // 4), batch)
        price = cost(batch, generous, self._max_depth) - usual
        was_probing = self._is_probing
        self._is_probing = self._probe_credit >= price or self._model.num_samples < MIN_SAMPLES
        if self._is_probing:
            self._probe_credit, depth = 0.0, self._max_depth
        return DraftPlan(depth, max(budget, generous) if was_probing else budget)

    def _search(self, batch: int, cost: StepCost, sees_drafts: bool) -> _Choice:
        """Tries each depth on the remembered drafts.

        Args:
            sees_drafts: Whether each step will get the budget that suits its own drafts.
        """
        budgets = _candidate_budgets(batch * self._max_drafts, batch)
        verified, added = (each[..., budgets] for each in self._model.forecast(batch))
        if not sees_drafts:
            verified, added = verified.mean(1, keepdim=True), added.mean(1, keepdim=True)
        counts, places = verified.round().long().unique(return_inverse=True)
        depths = range(1, self._max_depth + 1)
        table = torch.tensor([[cost(batch, n, d) for n in counts.tolist()] for d in depths])
        times = table.float().gather(1, places.flatten(1)).view_as(places)

        # Tokens over time is greatest where tokens, less time at that very rate, is greatest.
        best = _Choice(0, 0, batch / cost(batch, 0, 0))
        while True:
            picks = (added - best.rate * times).argmax(2, keepdim=True)
            tokens, time, drafts = (
                each.gather(2, picks).mean((1, 2)) for each in (batch + added, times, verified)
            )
            rate, level = (tokens / time).max(0)
            if not rate > best.rate * 1.001:
                return best
            budget = round(float(drafts[level])) if sees_drafts else budgets[picks[level, 0, 0]]
            best = _Choice(int(level) + 1, budget, float(rate))


def _round_budget(budget: int, batch: int) -> int:
    """Up to a round number of rows, as each new number costs a compilation or a capture."""
    rows = batch + budget
    step = 1 << max(rows.bit_length() - 3, 0)
    return -(-rows // step) * step - batch


def _candidate_budgets(most: int, batch: int) -> list[int]:
    budgets = [0]
    while budgets[-1] < most:
        budgets.append(min(_round_budget(budgets[-1] + 1, batch), most))
    return budgets
