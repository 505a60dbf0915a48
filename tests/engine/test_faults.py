"""Running out of memory or pages, NaNs and interrupts."""

import itertools
import random

import pytest
import torch

from forerun import SamplingParams
from forerun.testing import FailingAllocation, no_read_back
from tests.engine.soak import soak
from tests.models import CONFIGS, random_prompts, scheduled_work, tiny_llm, token_ids
from tests.references import record_drafts

PROMPTS = random_prompts([3, 18, 9])
PARAMS = [SamplingParams(seed=seed, max_tokens=12, frequency_penalty=0.3) for seed in range(3)]


def outcome(llm, step):
    records = record_drafts(llm)
    results = [llm.submit(*request) for request in zip(PROMPTS, PARAMS, strict=True)]
    while step(llm):
        pass
    return token_ids(results), [(s, drafts.tokens[i].tolist()) for s, i, drafts in records]


@pytest.mark.parametrize("worker", CONFIGS)
def test_a_step_that_runs_out_of_memory_anywhere_can_be_repeated(worker):
    config = {"use_rejection_sampling": True}
    rng, stages = random.Random(0), set()

    def failing_step(llm):
        for index in itertools.count(rng.randrange(70), 70):
            try:
                with FailingAllocation(index):
                    return llm.step()
            except torch.OutOfMemoryError as error:
                trace = error.__traceback__
                while trace := trace.tb_next:
                    stages.add(trace.tb_frame.f_code.co_name)
        raise AssertionError

    expected = outcome(
        tiny_llm(worker, config=config, prefill_chunk_size=8), lambda llm: llm.step()
    )
    assert outcome(tiny_llm(worker, config=config, prefill_chunk_size=8), failing_step) == expected
    assert {"target_pass", "accept", "_forward_impl", "commit"} <= stages


@pytest.mark.parametrize("worker", CONFIGS)
def test_a_decode_step_reads_nothing_back(worker):
    llm = tiny_llm(worker, config={"adaptive_draft_len": True})
    for request in zip(PROMPTS, PARAMS, strict=True):
        llm.submit(*request)
    llm.step()
    shape = llm.core.speculator.shape(scheduled_work(llm), 3, 2)
    work = torch.tensor(shape.work)
    with torch.no_grad(), no_read_back():
        output = llm.core.runner.forward(shape, work)
    assert output.new_tokens_lens.min() >= 1


@pytest.mark.parametrize("worker", ["eagle", "vanilla", "tree", "dspark"])
def test_a_full_pool_preempts_and_changes_no_token(worker):
    params = [one.model_copy(update={"max_tokens": 40}) for one in PARAMS]
    llm = tiny_llm(worker, max_seq_len=64, kv_cache_tokens=80)
    results = llm.generate(PROMPTS, params)
    assert sum(result.stats.preemptions for result in results) > 0
    assert token_ids(results) == token_ids(tiny_llm().generate(PROMPTS, params))


@pytest.mark.parametrize("worker", [None, "eagle", "tree"])
def test_nan_ends_its_request_and_leaves_nothing_behind(worker):
    llm = tiny_llm(worker, max_batch_size=2)
    expected = token_ids(llm.generate(PROMPTS, PARAMS))

    def poison_the_long_prompt(module, arguments, embedded):
        if embedded.shape[1] > 40:
            embedded[0, -40:] = torch.nan

    llm.target.model.get_input_embeddings().register_forward_hook(poison_the_long_prompt)
    # It shares a step with the first prompt, and leaves its pages to the second.
    bad, *others = llm.generate([[1] * 40, *PROMPTS], [PARAMS[0], *PARAMS])
    assert (bad.finish_reason, bad.token_ids) == ("error", [])
    assert "NaN" in bad.error
    assert token_ids(others) == expected


@pytest.mark.parametrize("index", [5, 200, 700, 1500])
def test_an_interrupt_leaves_the_engine_usable(index):
    class Interrupt(FailingAllocation):
        def __torch_dispatch__(self, *arguments, **keywords):
            try:
                return super().__torch_dispatch__(*arguments, **keywords)
            except torch.OutOfMemoryError:
                raise KeyboardInterrupt from None

    llm = tiny_llm("tree")
    expected = token_ids(llm.generate(PROMPTS, PARAMS))
    bystander = llm.submit(PROMPTS[0], PARAMS[0])
    with pytest.raises(KeyboardInterrupt), Interrupt(index):
        llm.generate(PROMPTS, PARAMS)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == expected
    while llm.step():
        pass
    assert bystander.token_ids == expected[0]


def test_soak():
    tally = soak(num_requests=240, seed=0)
    assert (
        min(tally[event] for event in ("finished", "abort", "error", "oom", "preempted", "hit")) > 0
    )
