"""The scheduler against dummy costs, so that nothing here depends on a clock."""

import itertools
from collections import Counter

import pytest
import torch

from forerun import SamplingParams, SpecWorkerBase
from forerun.config import DecodingConfig
from forerun.host import (
    DraftPlan,
    Drafts,
    DraftScheduler,
    Phase,
    RequestTable,
    Work,
    WorkerNeeds,
    plan_step,
)
from forerun.host.scheduling import draft_scheduler
from forerun.host.scheduling.acceptance import LATER_DRAFT_WORTH, AcceptanceModel, Sample
from forerun.step_cost import MeasuredStepCost
from forerun.workers import ChainBuilder, accept, commit
from tests.models import CONFIGS, random_prompts, tiny_llm, token_ids

NEEDS = WorkerNeeds(max_drafts=4, max_depth=4)
GREEDY = SamplingParams(temperature=0)


class NoCache:
    spec_dec_fields = ()

    def commit_path(self, layout, path):
        pass


class Guesser(SpecWorkerBase):
    """The target always wants 0. Each draft is 0 with chance `skill`, and claims `confidence`."""

    def __init__(self, skill, confidence):
        super().__init__(DecodingConfig(max_draft_len=4))
        self.skill, self.confidence = skill, confidence
        self.generator = torch.Generator().manual_seed(0)

    def _forward_impl(self, ids, positions, hidden, logits, metadata, step, draft_model):
        accepted = accept(self.config, logits, step)
        shape = (len(step.work), step.draft_len)
        tokens = (torch.rand(shape, generator=self.generator) > self.skill).long()
        return commit(
            accepted, Drafts.chain(tokens, torch.full(shape, self.confidence)), metadata, step
        )


def roofline(batch, drafts, depth):
    """Rows are free up to 16, and drafting costs a twentieth of a pass per level."""
    return max(16, batch + drafts) + depth * max(16, batch) / 20


def throughput(scheduler, worker, batch, steps=150):
    table = RequestTable(NEEDS, batch, 16, 2, "cpu")
    tokens, time, waiting = 0, 0, 0
    for _ in range(steps):
        work = [Work(slot, Phase.DECODE, 0, 1 + waiting) for slot in range(batch)]
        step = plan_step(table, work, **scheduler.plan(batch)._asdict(), defer=True)
        logits = torch.tensor([1.0, 0.0]).expand(len(step.logit_rows), -1)
        output = worker(None, None, None, logits, NoCache(), step, None)
        scheduler.observe(step, output)
        tokens, waiting = tokens + int(output.new_tokens_lens.sum()), step.draft_len
        time += roofline(batch, len(step.logit_rows) - batch, step.draft_len)
    return tokens / time


@pytest.mark.parametrize("batch", [1, 4, 8, 64])
@pytest.mark.parametrize(("skill", "confidence"), [(0.8, 0.8), (0.8, 0.3), (0.0, 0.9)])
def test_it_nears_the_best_fixed_length_whatever_the_drafter_claims(batch, skill, confidence):
    def fixed(length):
        gain = sum(skill**depth for depth in range(length + 1))
        return batch * gain / roofline(batch, batch * length, length)

    worker = Guesser(skill, confidence)
    scheduler = DraftScheduler(worker.config, NEEDS, roofline)
    rate = throughput(scheduler, worker, batch, steps=40 + 400 // batch)
    assert rate >= 0.94 * max(map(fixed, range(5)))


def test_it_stops_drafting_under_load_and_recovers():
    worker = Guesser(0.7, 0.7)
    scheduler = DraftScheduler(worker.config, NEEDS, roofline)
    before = throughput(scheduler, worker, 2, 100)
    throughput(scheduler, worker, 64, 30)
    assert Counter(scheduler.plan(64) for _ in range(9)).most_common(1)[0][0] == DraftPlan(0, 0)
    assert throughput(scheduler, worker, 2, 100) > 0.9 * before


def test_it_notices_when_a_useless_drafter_turns_good():
    worker = Guesser(0.0, 0.9)
    scheduler = DraftScheduler(worker.config, NEEDS, roofline)
    assert throughput(scheduler, worker, 1, 200) < 1 / 16
    worker.skill = 0.9
    assert throughput(scheduler, worker, 1, 400) > 2 / 16


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"draft_len_schedule": {8: 2, 4: 4, 32: 1}}, [4, 4, 2, 2, 1, 0]),
        ({"max_concurrency": 4}, [4, 4, 0, 0, 0, 0]),
        ({"adaptive_draft_len": False}, [4] * 6),
    ],
)
def test_manual_settings_need_no_cost(options, lengths):
    scheduler = DraftScheduler(DecodingConfig(max_draft_len=4, **options), NEEDS)
    assert [scheduler.plan(batch).draft_len for batch in (1, 4, 5, 8, 32, 33)] == lengths


def test_a_budget_goes_to_the_likeliest_drafts_and_dropped_ones_get_no_row():
    table = RequestTable(NEEDS, 3, 16, 9, "cpu")
    table.draft_tokens[:3] = torch.arange(1, 5)
    table.draft_survival[:3] = torch.tensor([[9, 8, 5, 5], [5, 1, 1, 1], [2, 1, 0, 0]]) / 10
    work = [Work(slot, Phase.DECODE, 0, 5) for slot in range(3)]
    # The three-way tie goes to the shallowest.
    assert plan_step(table, work, draft_budget=3).input_ids.tolist() == [0, 1, 2, 0, 1, 0]


class Anticipator(SpecWorkerBase):
    """q = (0.5, 0.5). Its second confidence is 0.9 after the first symbol, and otherwise 0."""

    def _forward_impl(self, ids, positions, hidden, logits, metadata, step, draft_model):
        accepted = accept(self.config, logits, step)
        chain, uniform = ChainBuilder(self.config, accepted, step), torch.zeros(1, 2)
        first = chain.draw(uniform, torch.tensor([0.8]))
        chain.draw(uniform, 0.9 * (first == 0))
        return commit(accepted, chain.drafts(), metadata, step)


@pytest.mark.parametrize("method", ["use_rejection_sampling", "use_block_verification"])
@pytest.mark.parametrize("peeks", [False, True])
def test_the_budget_does_not_anticipate_the_tokens_that_it_admits(method, peeks):
    steps_per_second = (1, 0.5, 0.45)
    needs = WorkerNeeds(max_drafts=2, max_depth=2)
    worker = Anticipator(DecodingConfig(max_draft_len=2, **{method: True}))
    scheduler = DraftScheduler(
        worker.config, needs, lambda b, n, d: 1 / steps_per_second[min(n, 2)]
    )
    table, trials, first_symbols = RequestTable(needs, 1, 4096, 2, "cpu"), 700, 0
    table.admit(0, [0], SamplingParams(seed=0))
    start = 0
    for _ in range(trials):
        budget = scheduler.plan(1).draft_budget
        if peeks:
            gains = [1, *(1 + table.draft_survival[0].cumsum(0))]
            budget = max(range(3), key=lambda n: gains[n] * steps_per_second[n])
        step = plan_step(table, [Work(0, Phase.DECODE, start, 3)], draft_budget=budget)
        logits = torch.tensor([0.7, 0.3]).log().expand(len(step.logit_rows), -1)
        output = worker(None, None, None, logits, NoCache(), step, None)
        scheduler.observe(step, output)
        first_symbols += int(output.new_tokens[0, 0] == 0)
        start += int(output.new_tokens_lens[0])
    assert first_symbols / trials == pytest.approx(0.85 if peeks else 0.7, abs=0.055)


@pytest.mark.parametrize("worker", CONFIGS)
def test_ragged_budgets_change_no_token(worker):
    prompts = random_prompts([4, 9, 2, 17])
    params = [SamplingParams(temperature=seed / 3, seed=seed, max_tokens=30) for seed in range(4)]
    llm = tiny_llm(worker, config={"adaptive_draft_len": True})
    expected = token_ids(tiny_llm().generate(prompts, params))
    assert token_ids(llm.generate(prompts, params)) == expected

    plans, rows = itertools.cycle([(3, 5), (2, 1), (3, 0), (3, 7), (0, 3), (0, 0)]), []
    llm.core.speculator.draft_scheduler.plan = lambda batch: DraftPlan(*next(plans))
    llm.core.speculator.draft_scheduler.prices = lambda batch: None
    llm.worker.register_forward_pre_hook(lambda _, a: rows.append(len(a[0]) - len(a[5].work)))
    assert token_ids(llm.generate(prompts, params)) == expected
    assert max(rows[1:]) == 7


def test_a_schedule_switches_off_above_its_batch_size_and_back_on():
    llm = tiny_llm("eagle", config={"max_draft_len": 2, "draft_len_schedule": {4: 2}})
    params = SamplingParams(temperature=0, max_tokens=60)
    long = [llm.submit(prompt, params) for prompt in random_prompts([5] * 4)]
    for _ in range(3):
        llm.step()
    drafted = long[0].stats.drafted
    crowd = llm.generate(random_prompts([5] * 4, 1), params.model_copy(update={"max_tokens": 9}))
    assert long[0].stats.drafted == drafted > 0
    assert not any(result.stats.drafted for result in crowd)
    accepted = sum(result.stats.accepted for result in long)
    while llm.step():
        pass
    assert sum(result.stats.accepted for result in long) > accepted + 20


def test_it_follows_a_drafter_that_worsens_without_drafting_at_full_depth(monkeypatch):
    monkeypatch.setattr(draft_scheduler, "PROBE_SHARE", 0)
    worker = Guesser(0.6, 0.6)
    scheduler = DraftScheduler(worker.config, NEEDS, roofline)
    throughput(scheduler, worker, 4, 40)
    assert scheduler.plan(4).draft_len == 3
    worker.skill = worker.confidence = 0.15
    throughput(scheduler, worker, 4, 70)
    assert scheduler.plan(4).draft_len == 1


def test_shallow_drafts_are_continued_as_deep_ones_went_on():
    model = AcceptanceModel(NEEDS)
    model.add_drafts(Sample([0.8, 0.4, 0.1, 0.1], [0, 1, 2, 3], draft_len=4))
    model.add_drafts(Sample([0.4], [0], draft_len=1))
    verified, added = model.forecast(2)
    assert verified[:, -1].tolist() == [2, 4, 6, 8]
    later = torch.tensor([0, 0.4 + 0.2, 0.1 + 0.05, 0.1 + 0.05]).cumsum(0)
    torch.testing.assert_close(added[:, -1], 1.2 + LATER_DRAFT_WORTH * later, atol=1e-4, rtol=0)


def test_the_measured_cost_follows_its_measurements(monkeypatch):
    def true_cost(batch, drafts, depth, backlog):
        return max(16, batch + drafts) + batch / 2 + depth * (1 + batch / 8) + backlog * batch / 8

    def time(_, point):
        return true_cost(point.batch, point.batch * point.drafts_each, point.depth, point.backlog)

    monkeypatch.setattr(MeasuredStepCost, "_time", time)
    cost = MeasuredStepCost(tiny_llm("eagle", max_batch_size=128).core.runner)
    steps = [(1, 0, 0), (1, 3, 3), (16, 40, 2), (40, 20, 1), (64, 0, 0), (128, 384, 3)]
    for batch, drafts, depth in steps:
        expected = true_cost(batch, drafts, depth, backlog=not depth)
        assert cost(batch, drafts, depth) == pytest.approx(expected, rel=0.01)
