"""Steps that are launched before the one in front of them has been recorded."""

import itertools
import random

import pytest
import torch

from forerun import SamplingParams, Speculator
from forerun.host import DraftPlan
from forerun.testing import FailingAllocation
from tests.engine.test_graphs import graphed_llm
from tests.models import CONFIGS, random_prompts, tiny_llm, tiny_model, token_ids

PROMPTS = random_prompts([3, 18, 9, 5])
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, logprobs=2),
    SamplingParams(seed=1, frequency_penalty=0.4),  # runs to the context limit
    SamplingParams(temperature=0.7, seed=2, max_tokens=24, stop_token_ids=range(12), min_tokens=6),
    SamplingParams(temperature=0, max_tokens=14, repetition_penalty=1.3),
]
PENALISED = SamplingParams(seed=3, max_tokens=24, frequency_penalty=0.4)


def pipelined(worker, device, **options):
    """An engine, and for each step that it launches, whether that was ahead."""
    model = tiny_model(dtype=dtype_for(device), num_hidden_layers=1)
    llm, ahead = graphed_llm(worker, device, model, **options), []
    launch = llm.core._pipeline._launch

    def spy(batch, after=None):
        step = launch(batch, after)
        ahead.append(after is not None)
        return step

    llm.core._pipeline._launch = spy
    return llm, ahead


def dtype_for(device):
    return torch.float32 if device.type == "cuda" else torch.float64


def eager(device, worker=None, seed=0, **options):
    model = tiny_model(dtype=dtype_for(device), seed=seed, num_hidden_layers=1)
    return tiny_llm(worker, model, device=device, max_seq_len=48, cuda_graphs=False, **options)


def drain(llm):
    while llm.step():
        pass


def step_until_ahead(llm, ahead):
    llm.step()
    while not ahead[-1]:
        assert llm.step()


@pytest.mark.parametrize("worker", [None, *CONFIGS])
def test_running_ahead_changes_no_token_and_no_statistic(worker, native_device):
    llm, ahead = pipelined(worker, native_device, max_batch_size=3)
    results = [llm.submit(*request) for request in zip(PROMPTS[:2], PARAMS, strict=False)]
    step_until_ahead(llm, ahead)
    results += [llm.submit(*request) for request in zip(PROMPTS[2:], PARAMS[2:], strict=True)]
    llm.step()
    llm.step()
    assert results[2].token_ids, "a newcomer waits for the step in flight, and no longer"
    drain(llm)

    expected = eager(native_device).generate(PROMPTS, PARAMS)
    assert token_ids(results) == token_ids(expected)
    assert [one.finish_reason for one in results] == ["length", "length", "stop", "length"]
    for ours, theirs in zip(results[0].logprobs, expected[0].logprobs, strict=True):
        assert ours.top == pytest.approx(theirs.top, abs=1e-4)
    stats = [one.stats for one in eager(native_device, worker).generate(PROMPTS, PARAMS)]
    assert [one.stats for one in results] == stats
    assert sum(ahead) >= 4


@pytest.mark.parametrize("worker", ["eagle", "dspark"])
def test_a_drafter_catches_up_on_steps_that_it_sat_out_in_flight(worker, native_device):
    (llm, ahead), survivals = pipelined(worker, native_device), []
    for each in (llm, eager(native_device, worker, draft_model=llm.draft_model)):
        plans = iter([(0, 0)] * 6 + [(3, None)] * 2)
        each.core.speculator.draft_scheduler.plan = lambda batch, plans=plans: DraftPlan(
            *next(plans)
        )
        each.core.speculator.draft_scheduler.observe = lambda _, out: survivals.append(
            out.next_drafts.survival
        )
        each.worker.config = each.worker.config.model_copy(update={"adaptive_draft_len": True})
        each.submit(PROMPTS[0], PENALISED)
        for _ in range(7):
            each.step()
    assert all(ahead[2:])
    assert survivals[6].shape == (1, 3)
    torch.testing.assert_close(survivals[6], survivals[13])


def test_the_next_step_is_launched_before_this_one_is_recorded(native_device, monkeypatch):
    llm, events = pipelined(None, native_device)
    record = Speculator.record
    monkeypatch.setattr(Speculator, "record", lambda *a: events.append("record") or record(*a))
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=4))
    # Nothing follows a prefill, or a step that is sure to be the last.
    assert events == [False, "record", False, True, "record", True, "record", "record"]


@pytest.mark.parametrize("worker", ["vanilla", "dspark_tree"])
def test_pages_of_requests_that_end_in_flight_serve_later_ones(worker, native_device):
    llm, ahead = pipelined(worker, native_device)
    plans = itertools.cycle([(3, None), (0, 0), (0, 0), (2, 2)])
    llm.core.speculator.draft_scheduler.plan = lambda batch: DraftPlan(*next(plans))
    prompts = random_prompts([14, 15], seed=1)
    stops = SamplingParams(seed=1, min_tokens=14, stop_token_ids=range(24))
    aborted, stopped = llm.submit(prompts[0], PENALISED), llm.submit(prompts[1], stops)
    while len(aborted.token_ids) < 10:
        step_until_ahead(llm, ahead)
    kept = aborted.token_ids[:]
    llm.abort(aborted)
    drain(llm)
    assert (aborted.token_ids, stopped.finish_reason, ahead[-1]) == (kept, "stop", True)

    longer = [one.prompt_token_ids + one.token_ids for one in (aborted, stopped)]
    greedy = SamplingParams(temperature=0, max_tokens=8)
    del llm.core.speculator.draft_scheduler.plan
    results = llm.generate(longer, greedy)
    expected = eager(native_device, worker).generate(longer, greedy)
    assert [one.stats.cached_prompt_tokens for one in results] == [16, 16]
    assert token_ids(results) == token_ids(expected)
    assert [one.stats.accepted for one in results] == [one.stats.accepted for one in expected]


def test_a_full_pool_preempts_between_steps_in_flight(native_device):
    llm, ahead = pipelined("eagle", native_device, kv_cache_tokens=80)
    params = SamplingParams(seed=0, max_tokens=28)
    results = llm.generate(PROMPTS[:3], params)
    assert sum(one.stats.preemptions for one in results)
    assert token_ids(results) == token_ids(eager(native_device).generate(PROMPTS[:3], params))
    assert any(ahead)
    assert not any(llm.core.runner.attention.cache.pages.owned)


def test_a_request_that_waits_for_pages_does_not_hold_the_others_back(native_device):
    llm, ahead = pipelined(None, native_device, kv_cache_tokens=48)
    first = llm.submit(PROMPTS[0], SamplingParams(max_tokens=8))
    second = llm.submit(random_prompts([40])[0], SamplingParams(max_tokens=1))
    step_until_ahead(llm, ahead)
    assert (first.finish_reason, second.token_ids) == (None, [])
    drain(llm)
    assert second.finish_reason == "length"


@pytest.mark.parametrize("worker", ["eagle", "tree"])
def test_nan_in_flight_costs_the_others_nothing(worker, native_device):
    llm, ahead = pipelined(worker, native_device, max_batch_size=2)
    results = [llm.submit(prompt, PENALISED) for prompt in PROMPTS[:3]]
    step_until_ahead(llm, ahead)
    cache = llm.core.runner.attention.cache
    cache.target_pools[0][:, cache.pages.owned[0][0] * 16] = torch.nan
    while not results[0].finish_reason:
        llm.step()
    assert (results[0].finish_reason, ahead[-1]) == ("error", True)
    drain(llm)
    expected = token_ids(eager(native_device).generate(PROMPTS[:3], PENALISED))
    expected[0] = expected[0][: len(results[0].token_ids)]
    assert token_ids(results) == expected


def test_running_out_of_memory_anywhere_loses_and_doubles_nothing(native_device):
    llm, ahead = pipelined("ngram", native_device)
    params = PENALISED.model_copy(update={"max_tokens": 36})
    results = [llm.submit(prompt, params) for prompt in PROMPTS[::2]]
    rng, stages, is_busy = random.Random(0), set(), True
    while is_busy:
        before = [one.token_ids[:] for one in results]
        try:
            with FailingAllocation(rng.randrange(rng.choice([16, 300, 3000]))):
                is_busy = llm.step()
        except torch.OutOfMemoryError as error:
            assert token_ids(results) == before
            trace = error.__traceback__
            while trace := trace.tb_next:
                stages.add(trace.tb_frame.f_code.co_name)
    assert token_ids(results) == token_ids(eager(native_device).generate(PROMPTS[::2], params))
    assert {"read_back", "_launch"} <= stages
    assert any(ahead)


def test_an_interrupt_drops_the_step_in_flight(native_device, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    llm, ahead = pipelined("eagle", native_device)
    result = llm.submit(PROMPTS[0], PENALISED)
    step_until_ahead(llm, ahead)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Speculator, "record", interrupt)
        llm.step()
    drain(llm)
    assert [result.token_ids] == token_ids(eager(native_device).generate(PROMPTS[0], PENALISED))


def test_no_token_of_the_old_weights_follows_an_update(native_device):
    llm, ahead = pipelined(None, native_device)
    greedy = SamplingParams(temperature=0, max_tokens=12)
    result = llm.submit(PROMPTS[0], greedy)
    step_until_ahead(llm, ahead)
    old, retrained = result.token_ids[:], eager(native_device, seed=5)
    llm.update_weights(target=retrained.target.model.state_dict())
    drain(llm)
    (rest,) = retrained.generate(PROMPTS[0] + old, greedy)
    assert result.token_ids == (old + rest.token_ids)[:12]


def test_a_masked_request_is_never_run_ahead(native_device):
    llm, ahead = pipelined("ngram", native_device)
    only_seven = torch.tensor([1 << 7, 0], dtype=torch.int32)
    (result,) = llm.generate(PROMPTS[0], PARAMS[0], token_mask=lambda path: only_seven)
    assert (result.token_ids, any(ahead)) == ([7] * 24, False)


@pytest.mark.gpu
@pytest.mark.parametrize("worker", [None, *CONFIGS])
def test_a_steady_step_waits_for_nothing_but_its_event(worker):
    llm, ahead = pipelined(worker, torch.device("cuda"))
    llm.generate(PROMPTS[0], PARAMS[0])
    llm.submit(PROMPTS[0], PARAMS[0])
    step_until_ahead(llm, ahead)
    torch.cuda.set_sync_debug_mode("error")
    try:
        llm.step()
        llm.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ahead[-2:] == [True, True]
