"""How deep to draft and how many drafts to verify, for the most tokens per second."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.config import DecodingConfig
from forerun.host.parallel.ranks import Ranks
from forerun.host.protocols import WorkerNeeds
from forerun.host.scheduling.acceptance import AcceptanceModel, Sample
from forerun.host.step import Phase, Prices, SpecMetadata, StepShape, WorkerOutput
from forerun.kernels.rounding import round_up

StepCost = Callable[[int, int, int], float]
"""The time of a step, in any unit, from its requests, its verified drafts and its draft depth.
With neither drafts nor depth, it is that of plain decoding."""

# Drafting stays at full depth until this many requests' drafts have been seen.
MIN_SAMPLES = 16
REPLAN_STEPS = 32
# This share of the time goes on finding out whether more drafts would now pay.
PROBE_SHARE = 0.005
PROBE_DRAFTS = 4


class DraftPlan(NamedTuple):
    """`plan_step`'s arguments of the same names."""

    draft_len: int
    draft_budget: int | None


class DraftScheduler:
    """Call `plan` before each step, and `observe` after it.

    A budget comes only from drafts that have been judged already. One that looked at the waiting
    drafts would depend on the tokens that it admits, and so bias rejection sampling.

    Args:
        cost: Needed if `is_adaptive(config, needs)`.
        ranks: If given, each of them gets the first one's plan.
        for_graphs: Plan for the buckets of `StepGraphs`, so that few graphs serve every batch.
    """

    def __init__(
        self,
        config: DecodingConfig,
        needs: WorkerNeeds,
        cost: StepCost | None = None,
        ranks: Ranks | None = None,
        for_graphs: bool = False,
    ) -> None:
        if cost is None and self.is_adaptive(config, needs):
            raise ValueError("adaptive_draft_len needs a step cost")
        self._cost = cost if self.is_adaptive(config, needs) else None
        self._max_depth, self._ranks = needs.max_depth, ranks
        self._for_graphs, self._schedule = for_graphs, config.draft_len_schedule
        if config.max_concurrency is not None:
            self._schedule = {config.max_concurrency: needs.max_depth}
        self._model = AcceptanceModel(needs)
        self._best_plans: dict[int, DraftPlan] = {}
        # A graph can't stop early, and ranks might not stop together.
        self._sets_prices = needs.takes_prices and not for_graphs and ranks is None
        self._prices: dict[int, Prices] = {}
        self._steps_observed = 0
        # The last step's drafts, by slot.
        self._unjudged: dict[int, Sample] = {}
        self._probe_credit, self._is_probing = 0.0, False

    @staticmethod
    def is_adaptive(config: DecodingConfig, needs: WorkerNeeds) -> bool:
        return config.is_adaptive and needs.max_depth > 0

    def plan(self, batch: int) -> DraftPlan:
        """The plan for a step of that many requests."""
        if self._schedule is not None:
            sizes = [size for size in self._schedule if size >= batch]
            depth = self._schedule[min(sizes)] if sizes else 0
            return DraftPlan(depth, None if depth else 0)
        if self._cost is None:
            return DraftPlan(self._max_depth, None)
        plan = self._adapt(round_up(batch) if self._for_graphs else batch, self._cost)
        return self._ranks.broadcast(plan) if self._ranks else plan

    def prices(self, batch: int) -> Prices | None:
        """What drafting costs under the last plan for that batch, if the worker takes prices."""
        return self._prices.get(batch)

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
        is_idle = any(not plan.draft_len for plan in self._best_plans.values())
        if count % REPLAN_STEPS == 0 or count < MIN_SAMPLES or (is_idle and has_verified):
            self._best_plans.clear()

    def _adapt(self, batch: int, cost: StepCost) -> DraftPlan:
        if not self._model.num_samples:
            return DraftPlan(self._max_depth, max(batch, PROBE_DRAFTS))

        if batch not in self._best_plans:
            self._best_plans[batch] = self._search(batch, cost)
        depth, budget = self._best_plans[batch]
        assert budget is not None
        # A probe drafts at full depth, and its next step verifies more than is thought to pay.
        generous = self._round_budget(budget + max(PROBE_DRAFTS, budget // 4), batch)
        usual = cost(batch, budget, depth)
        self._probe_credit += usual * PROBE_SHARE
        is_due = self._probe_credit >= cost(batch, generous, self._max_depth) - usual
        was_probing = self._is_probing
        self._is_probing = is_due or self._model.num_samples < MIN_SAMPLES
        if self._is_probing:
            self._probe_credit, depth = 0.0, self._max_depth
        return DraftPlan(depth, generous if was_probing else budget)

    def _search(self, batch: int, cost: StepCost) -> DraftPlan:
        verified, added = self._model.forecast(batch)
        budgets = self._candidate_budgets(verified.shape[1] - 1, batch)
        best, best_rate = DraftPlan(0, 0), batch / cost(batch, 0, 0)
        forecasts = zip(verified[:, budgets].tolist(), added[:, budgets].tolist(), strict=True)
        for depth, forecast in enumerate(forecasts, 1):
            for budget, drafts, gain in zip(budgets, *forecast, strict=True):
                if (rate := (batch + gain) / cost(batch, round(drafts), depth)) > best_rate:
                    best, best_rate = DraftPlan(depth, budget), rate
        if self._sets_prices:
            drafts, deepest = max(best.draft_budget or 0, batch), self._max_depth
            shallow = cost(batch, drafts, 1)
            level = (cost(batch, drafts, deepest) - shallow) / max(deepest - 1, 1)
            # From the step's first draft, which has a cost of its own, to where one request has
            # twice its share.
            most = drafts + drafts // batch
            draft = (cost(batch, most, 1) - cost(batch, 1, 1)) / (most - 1)
            self._prices[batch] = Prices(level * best_rate, draft * best_rate)
            # The worker drops the drafts that don't pay, so an easy step may have more.
            return DraftPlan(best.draft_len, 2 * (best.draft_budget or 0))
        return best

    def _round_budget(self, budget: int, batch: int) -> int:
        """Up to a round number of rows, as each new number costs a compilation or a capture."""
        return round_up(batch + budget, bits=2 if self._for_graphs else 3) - batch

    def _candidate_budgets(self, most: int, batch: int) -> list[int]:
        budgets = [0]
        while budgets[-1] < most:
            budgets.append(min(self._round_budget(budgets[-1] + 1, batch), most))
        return budgets[1:]
