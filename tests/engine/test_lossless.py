"""Speculation changes no token, whatever the worker, the family, the options or the batch."""

import pytest
import torch

from forerun import SamplingParams
from tests.models import (
    CONFIGS,
    FAMILIES,
    acceptance_levels,
    random_prompts,
    tiny_llm,
    tiny_model,
    token_ids,
    transformers_greedy,
)

PROMPTS = random_prompts([1, 2, 6, 19, 37])
GREEDY = SamplingParams(temperature=0, max_tokens=40)
OPTIONS = [
    {"temperature": 0.7},
    {"temperature": 1.2, "top_k": 5, "top_p": 0.8, "logprobs": 2},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.1},
    {"min_p": 0.2, "presence_penalty": 0.5, "logit_bias": {3: 4.0, 5: -100}},
    {"temperature": 0.5, "min_tokens": 20, "stop_token_ids": list(range(8))},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_transformers(family):
    model = tiny_model(family)
    expected = [transformers_greedy(model, prompt, 40) for prompt in PROMPTS]
    for worker in [None, *CONFIGS]:
        llm = tiny_llm(worker, model, max_batch_size=3, prefill_chunk_size=7)
        results = llm.generate(PROMPTS, GREEDY)
        assert token_ids(results) == expected, worker
        if worker:
            assert acceptance_levels(results) == {"zero", "partial", "full"}, worker


@pytest.mark.parametrize("worker", CONFIGS)
def test_every_option_gives_the_tokens_of_plain_decoding(worker):
    params = [SamplingParams(seed=i, max_tokens=40, **options) for i, options in enumerate(OPTIONS)]
    plain = tiny_llm()
    alone = [plain.generate(prompt, one)[0] for prompt, one in zip(PROMPTS, params, strict=True)]
    results = tiny_llm(worker, prefill_chunk_size=8).generate(PROMPTS, params)
    assert token_ids(results) == token_ids(alone)
    assert sum(result.stats.accepted for result in results) > 5
    for ours, theirs in zip(results[1].logprobs, alone[1].logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert ours.top == pytest.approx(theirs.top, abs=1e-5)


@pytest.mark.parametrize("worker", ["eagle", "tree", "dspark"])
def test_a_useless_drafter_changes_nothing(worker):
    llm = tiny_llm(worker)
    for weight in llm.draft_model.parameters():
        weight.data.fill_(torch.nan)
    expected = token_ids(tiny_llm().generate(PROMPTS, GREEDY))
    assert token_ids(llm.generate(PROMPTS, GREEDY)) == expected


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_after_traffic():
    llm = tiny_llm("eagle")
    seeded, unseeded = SamplingParams(seed=7, max_tokens=20), SamplingParams(max_tokens=20)
    alone = llm.generate(PROMPTS[4], seeded)[0].token_ids
    assert llm.generate(PROMPTS, [unseeded] * 4 + [seeded])[4].token_ids == alone
    assert llm.generate(PROMPTS[4], seeded)[0].token_ids == alone
    assert len({tuple(ids) for ids in token_ids(llm.generate([PROMPTS[4]] * 4, unseeded))}) > 1


@pytest.mark.parametrize("worker", CONFIGS)
def test_every_back_end_runs_the_whole_engine(worker, device):
    model = tiny_model("gemma3_text", torch.float32)
    prompts = PROMPTS[2:4]
    llm = tiny_llm(worker, model, device=device, prefill_chunk_size=16)
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=5))
    assert token_ids(results) == [transformers_greedy(model, prompt, 5) for prompt in prompts]
