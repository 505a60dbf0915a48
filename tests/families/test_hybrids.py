"""Recurrent state survives all that an engine does to a request."""

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.host import DraftPlan, Phase, Work
from forerun.testing.probes import FailingAllocation, capture_on_cpu, no_read_back
from tests.families.published import HYBRIDS, LAYOUTS, write
from tests.models import CONFIGS, random_prompts, scheduled_work, token_ids, transformers_greedy

PROMPTS = random_prompts([3, 8, 21], seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=16)


def states_of(llm):
    return [tensor for layer in llm.core.runner.attention.states.values() for tensor in layer]


def decoding(llm, prompts=PROMPTS):
    """Prefills the prompts. Returns their results, and their work in the next step."""
    results = [llm.submit(prompt, GREEDY) for prompt in prompts]
    for tensor in states_of(llm):
        tensor.fill_(7)
    llm.step()
    return results, scheduled_work(llm)


@pytest.mark.parametrize("family", HYBRIDS)
def test_slot_reuse_and_preemption_start_from_zeros(family, published):
    tiny, folder = published(family)
    llm = LLM(folder, CONFIGS["tree"], max_batch_size=2, prefill_chunk_size=6)
    assert llm.target.is_recurrent
    for tensor in states_of(llm):
        tensor.fill_(torch.nan)
    # The repeated prompt would hit a prefix cache, which has no state to give.
    prompts = [*PROMPTS, PROMPTS[2]]
    results = [llm.submit(prompt, GREEDY) for prompt in prompts]
    for _ in range(4):
        llm.step()
    llm.core.scheduler.restart()
    while llm.step():
        pass
    assert token_ids(results) == [transformers_greedy(tiny.model, one, 16) for one in prompts]


@pytest.mark.parametrize("family", HYBRIDS)
def test_ragged_budgets_draftless_steps_and_sampling(family, published):
    target = Target(published(family)[1])
    params = [SamplingParams(seed=seed, max_tokens=24, logprobs=0) for seed in range(3)]
    expected = LLM(target).generate(PROMPTS, params)
    for worker in ["eagle", "tree", "ngram"]:
        llm = LLM(target, CONFIGS[worker], prefill_chunk_size=9)
        plans = iter([(3, 4), (3, 7), (0, 0), (0, 0), (2, None), (3, 1), (3, 5)] * 9)
        llm.core.speculator.draft_scheduler.plan = lambda size, plans=plans: DraftPlan(*next(plans))
        results = llm.generate(PROMPTS, params)
        assert token_ids(results) == token_ids(expected), worker
        for ours, theirs in zip(results, expected, strict=True):
            assert ours.logprobs[-1].logprob == pytest.approx(theirs.logprobs[-1].logprob, abs=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_measuring_the_cost_of_steps_disturbs_no_state(family, published):
    tiny, folder = published(family)
    config = CONFIGS["tree"].model_copy(update={"adaptive_draft_len": True})
    results = LLM(folder, config, prefill_chunk_size=4).generate(PROMPTS, GREEDY)
    assert token_ids(results) == [transformers_greedy(tiny.model, one, 16) for one in PROMPTS]


@pytest.mark.parametrize(("family", "worker"), [("qwen3_5_text", "tree"), ("nemotron_h", "eagle")])
def test_a_step_that_runs_out_of_memory_can_be_repeated(family, worker, published):
    tiny, folder = published(family)
    llm = LLM(folder, CONFIGS[worker], max_batch_size=3)
    results, _ = decoding(llm)
    before = [tensor.clone() for tensor in states_of(llm)]
    failures, allocation = 0, 0
    while len(results[0].token_ids) == 1:
        try:
            with FailingAllocation(allocation):
                llm.step()
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, states_of(llm), before))
            failures, allocation = failures + 1, allocation + 23
    assert failures > 20
    while llm.step():
        pass
    assert token_ids(results) == [transformers_greedy(tiny.model, one, 16) for one in PROMPTS]


@pytest.mark.parametrize("family", LAYOUTS)
@torch.no_grad()
def test_a_padded_step_reads_nothing_back_and_spares_idle_slots(family, published):
    tiny, folder = published(family)
    target = Target(tiny.model)
    config = CONFIGS["tree"].model_copy(update={"speculative_model": folder})
    llm = LLM(target, config, max_batch_size=3)
    _, work = decoding(llm)
    idle, *busy = sorted(work)
    before = [tensor[idle.slot].clone() for tensor in states_of(llm)]
    padding = Work(llm.core.table.padding_slot, Phase.PADDING, 0, 1)
    shape = llm.core.speculator.shape([*busy, padding, padding], 3, 9)
    rows = torch.tensor(shape.work)
    with no_read_back():
        output = llm.core.runner.forward(shape, rows)
    assert all(map(torch.equal, [tensor[idle.slot] for tensor in states_of(llm)], before))
    for index, prompt in enumerate(PROMPTS[1:]):
        emitted = output.new_tokens[index, : output.new_tokens_lens[index]].tolist()
        assert emitted == transformers_greedy(tiny.model, prompt, 1 + len(emitted))[1:]


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_replayed_steps_advance_each_state_once(family, published):
    tiny, folder = published(family)
    llm = LLM(folder, CONFIGS["tree"], device="cpu")
    llm.core.runner.use_graphs(capture_on_cpu)
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=24))
    assert len(llm.core.runner.graphs)
    assert token_ids(results) == [transformers_greedy(tiny.model, one, 24) for one in PROMPTS]


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_every_back_end_runs_a_hybrid(family, published, device):
    tiny, folder = published(family)
    config = CONFIGS["tree"].model_copy(update={"max_draft_len": 2, "max_total_draft_tokens": 4})
    llm = LLM(folder, config, device=device)
    result = llm.generate(PROMPTS[0], SamplingParams(temperature=0, max_tokens=4))[0]
    assert result.token_ids == transformers_greedy(tiny.model, PROMPTS[0], 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_other_dtypes_stay_close_to_float32(family, dtype, published):
    tiny, folder = published(family)
    llm = LLM(folder, CONFIGS["tree"], dtype=dtype, prefill_chunk_size=5)
    result = llm.generate(PROMPTS[1], SamplingParams(temperature=0, max_tokens=12, logprobs=0))[0]
    logits = tiny.model(torch.tensor([PROMPTS[1] + result.token_ids])).logits[0, -13:-1]
    expected = logits.log_softmax(1)[range(12), result.token_ids]
    errors = (torch.tensor([entry.logprob for entry in result.logprobs]) - expected).abs()
    assert errors.median() < (0.05 if dtype == "bfloat16" else 1e-4)


def test_a_time_step_limit_past_float32_is_no_limit(published, tmp_path):
    tiny, _ = published("nemotron_h")
    config = tiny.config | {"time_step_limit": [0.0, 1e308]}
    llm = LLM(write(tmp_path, config, {"model.safetensors": tiny.target_tensors}))
    expected = transformers_greedy(tiny.model, PROMPTS[1], 16)
    assert token_ids(llm.generate([PROMPTS[1]], GREEDY)) == [expected]
