"""Each option's special values and limits, the defaults, and the end tokens."""

import itertools
import math

import pytest
import torch

from forerun import LLM, NGramDecodingConfig, SamplingParams
from forerun.checkpoints.target import Target
from forerun.config.sampling import MAX_BIAS, MAX_PENALTY
from forerun.engine import memory
from forerun.host import RequestTable, WorkerNeeds
from tests.models import (
    VOCAB,
    mtp_drafter,
    random_prompts,
    tiny_llm,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)

TOKENIZER = tiny_tokenizer()
END = TOKENIZER.eos_token_id
PROMPTS = random_prompts([6, 3])


def text_llm(worker=None, **config):
    return tiny_llm(worker, tiny_model(vocab_size=len(TOKENIZER), **config), tokenizer=TOKENIZER)


def favouring(text, **options):
    """Greedy, with the tokens of `text` as first, second and later choices."""
    biases = {token: 500.0 - 100 * rank for rank, token in enumerate(TOKENIZER.encode(text))}
    return SamplingParams(temperature=0, max_tokens=6, logit_bias=biases, **options)


def test_the_tokenizers_and_both_configs_end_tokens_stop():
    model = tiny_model(vocab_size=len(TOKENIZER), eos_token_id=7)
    model.generation_config.eos_token_id = [9, 10**6, -1]
    llm = tiny_llm("ngram", model, tokenizer=TOKENIZER)
    assert llm.eos_token_ids == (9, 7, END)
    for end in llm.eos_token_ids:
        options = [{}, {"min_tokens": 2}, {"ignore_eos": True}]
        params = [SamplingParams(max_tokens=5, logit_bias={end: 99}, **one) for one in options]
        assert [len(one.token_ids) for one in llm.generate(["a"] * 3, params)] == [1, 3, 5]


def test_without_params_the_generation_config_holds():
    model = tiny_model()
    model.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=3.0, max_new_tokens=9
    )
    llm, same = tiny_llm(None, model), SamplingParams(top_k=1, repetition_penalty=3, max_tokens=9)
    assert llm.default_params == same
    assert token_ids(llm.generate(PROMPTS)) == token_ids(llm.generate(PROMPTS, same))
    assert len(llm.generate(PROMPTS[0], SamplingParams(max_tokens=12))[0].token_ids) == 12
    assert tiny_llm().default_params == SamplingParams()


@pytest.mark.parametrize("seed", [5, -2, 2**64 - 1])
def test_n_samples_take_the_seeds_from_the_given_one_up(seed):
    llm, params = tiny_llm("tree"), SamplingParams(n=3, seed=seed, max_tokens=8)
    results = llm.generate(PROMPTS, params)
    alone = [SamplingParams(seed=(seed + index) % 2**64, max_tokens=8) for index in range(3)]
    assert token_ids(results) == token_ids(
        llm.generate([PROMPTS[0]] * 3 + [PROMPTS[1]] * 3, alone * 2)
    )
    assert [result.index for result in results] == [0, 1, 2] * 2
    streamed = [[], [], []]
    for update in llm.stream(PROMPTS[0], params):
        streamed[update.generation.index] += update.token_ids
    assert streamed == token_ids(results[:3])
    with pytest.raises(ValueError, match="n=3"):
        llm.submit(PROMPTS[0], params)


def test_a_seed_of_minus_one_is_no_seed():
    results = tiny_llm().generate([[1]] * 2, SamplingParams(seed=-1, temperature=9, max_tokens=9))
    assert results[0].token_ids != results[1].token_ids


@pytest.mark.parametrize("worker", [None, "ngram", "tree"])
@pytest.mark.parametrize(
    ("words", "text"),
    [(["a"], "bbbbbb"), (["aaa"], "aabaab"), (["aa", "ab", "ca"], "acbacb"), (["ba"], "aaaaaa")],
)
def test_bad_words_are_banned_at_every_draft_position(worker, words, text):
    assert text_llm(worker).generate("aaaaab", favouring("abc", bad_words=words))[0].text == text


def test_bad_words_of_one_token_need_no_mask():
    llm = text_llm()
    [request] = llm._intake.requests([1], SamplingParams(bad_words=["\n"]), None)
    assert request.token_mask is None
    assert request.params.logit_bias == {TOKENIZER.encode("\n")[0]: -math.inf}


def test_special_tokens_can_be_shown_and_can_be_stop_strings():
    options = [{}, {"skip_special_tokens": False}, {"stop": "<end>"}]
    params = [favouring("<end>", ignore_eos=True, **one) for one in options]
    outcomes = [(one.text, len(one.token_ids)) for one in text_llm().generate(["a"] * 3, params)]
    assert outcomes == [("", 6), ("<end>" * 6, 6), ("", 1)]


EXTREMES = [
    [{"temperature": value} for value in (0, 5e-324, 1e-20, 1, 1e308)],
    [{}, {"top_k": 10**30}, {"top_p": 5e-324}, {"min_p": 1}, {"min_p": 5e-324, "top_k": -1}],
    [{}, {"logit_bias": {1: MAX_BIAS, 2: -math.inf, 3: -1e308}, "logprobs": 32}],
    [{"repetition_penalty": value} for value in (1, MAX_PENALTY, 1 / MAX_PENALTY)],
]


@pytest.mark.parametrize("config", [None, {}, {"use_rejection_sampling": True}])
def test_no_accepted_value_makes_a_step_fail(config):
    model = tiny_model(dtype=torch.float32, vocab_size=20)
    worker = None if config is None else "eagle"
    llm = tiny_llm(worker, model, config=config or {}, max_seq_len=8)
    options = [a | b | c | d for a, b, c, d in itertools.product(*EXTREMES)]
    options += [{"max_tokens": 10**30}, {"min_tokens": 2**30 - 1}, {"seed": -(2**63)}]
    results = llm.generate([[1, 2, 3]] * len(options), [SamplingParams(**one) for one in options])
    for one, result in zip(options, results, strict=True):
        assert (result.finish_reason, result.error) == ("length", None), one
        assert "logit_bias" not in one or not {2, 3} & set(result.token_ids), one


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"min_tokens": 2**63},
        {"repetition_penalty": 1e39},
        {"repetition_penalty": 1e-50},
        {"logit_bias": {1: 1e39}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {1: math.nan}},
        {"logprobs": -1},
        {"bad_words": [""]},
        {"stop": "\ud800"},
        {"json_schema": "[" * 10**5},
    ],
)
def test_a_value_out_of_range_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)


def test_params_are_checked_and_copied_when_they_are_submitted():
    llm, params = tiny_llm(), SamplingParams(max_tokens=2, logit_bias={1: 99})
    with pytest.raises(ValueError, match="top_p"):
        llm.submit([1], params.model_copy(update={"top_p": 7}))
    with pytest.raises(ValueError, match="must be SamplingParams"):
        llm.submit([1], {"top_p": 1})
    result = llm.submit([1], params)
    params.logit_bias[VOCAB] = 1
    while llm.step():
        pass
    assert result.token_ids == [1, 1]


@pytest.mark.parametrize("options", [{"n": 2}, {"bad_words": ["a"]}])
def test_the_core_refuses_what_it_would_ignore(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is the host's job"):
        RequestTable(WorkerNeeds(), 1, 8, VOCAB, "cpu").check([1], SamplingParams(**options))


def test_keywords_that_would_be_ignored_are_refused():
    target = Target(tiny_model())
    for config in (None, NGramDecodingConfig()):
        with pytest.raises(ValueError, match="draft_model needs a speculative_config"):
            LLM(target, config, draft_model=mtp_drafter(target))
    for options in ({"dtype": "bfloat16"}, {"device": "meta"}, {"tensor_parallel": True}):
        with pytest.raises(ValueError, match=f"give {next(iter(options))} to Target"):
            LLM(target, **options)
    assert LLM(target, dtype="float64", device="cpu").target is target


def test_a_cpus_cache_is_bounded_by_the_machines_memory(monkeypatch, caplog):
    cell_bytes = 2 * 2 * 16 * 8
    monkeypatch.setattr(memory, "machine_bytes", lambda: 4096 * cell_bytes)
    with caplog.at_level("INFO", "forerun"):
        llm = tiny_llm()
    assert "at most 1024 tokens" in caplog.text
    assert "keeps 128 tokens" in caplog.text
    pool = llm.core.runner.attention.cache.target_pools[0].zero_()
    for prompt in random_prompts([40] * 30):
        llm.generate(prompt, SamplingParams(max_tokens=1))
    # What it keeps, one request's pages, and the two reserved ones.
    assert 128 <= pool[0].flatten(1).any(1).sum() <= 128 + 48 + 32
    assert llm.generate(prompt, SamplingParams(max_tokens=1))[0].stats.cached_prompt_tokens == 32
