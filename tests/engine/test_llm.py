"""Stops, limits, streaming, aborts and bad input."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.engine import GenerationStats
from tests.models import (
    CONFIGS,
    VOCAB,
    random_prompts,
    tiny_llm,
    tiny_model,
    tiny_tokenizer,
    token_ids,
    transformers_greedy,
)

PROMPTS = random_prompts([6, 3, 20, 11])
TOKENIZER = tiny_tokenizer()


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 24} | options)


def text_llm(worker="eagle", **options):
    model = tiny_model(vocab_size=len(TOKENIZER), eos_token_id=TOKENIZER.eos_token_id)
    return tiny_llm(worker, model, tokenizer=TOKENIZER, **options)


def step_ends(llm, prompt, params):
    """The whole output, and how long it was after each step."""
    updates = list(llm.stream(prompt, params))
    sizes = torch.tensor([len(update.token_ids) for update in updates])
    return updates[-1].generation, sizes.cumsum(0).tolist()


@pytest.mark.parametrize("worker", ["eagle", "tree"])
def test_stop_tokens_and_max_tokens_cut_an_accepted_run(worker):
    llm = tiny_llm(worker)
    whole, ends = step_ends(llm, PROMPTS[0], greedy())
    tokens = whole.token_ids
    inside = [n for n in range(1, 24) if n not in ends and tokens[n - 1] not in tokens[: n - 1]]
    assert inside
    for length in inside:
        stop = greedy(stop_token_ids=[tokens[length - 1]], logprobs=0)
        stopped, cut = llm.generate([PROMPTS[0]] * 2, [stop, greedy(max_tokens=length)])
        assert (stopped.token_ids, stopped.finish_reason) == (tokens[:length], "stop")
        assert (cut.token_ids, cut.finish_reason) == (tokens[:length], "length")
        assert len(stopped.logprobs) == stopped.stats.tokens + 1 == length


def test_the_models_eos_stops_unless_ignored_or_too_early():
    tokens = tiny_llm().generate(PROMPTS[0], greedy())[0].token_ids
    llm = tiny_llm("eagle", tiny_model(eos_token_id=tokens[3]))
    params = [greedy(), greedy(ignore_eos=True), greedy(min_tokens=10)]
    stopped, ignoring, held = llm.generate([PROMPTS[0]] * 3, params)
    assert stopped.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert ignoring.token_ids == tokens
    assert len(held.token_ids) > 10
    assert tokens[3] not in held.token_ids[:10]


@pytest.mark.parametrize("worker", [None, *CONFIGS])
def test_no_position_reaches_the_context_limit(worker):
    model = tiny_model(max_position_embeddings=16)
    llm, positions = tiny_llm(worker, model), []
    llm.target.decoder.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: positions.append(int(kwargs.get("position_ids", args[-1]).max())),
        with_kwargs=True,
    )
    prompts = random_prompts([14, 15, 5])
    results = llm.generate(prompts, greedy())
    assert token_ids(results) == [transformers_greedy(model, p, 16 - len(p)) for p in prompts]
    assert {result.finish_reason for result in results} == {"length"}
    assert max(positions) < 16


def test_stop_strings_cut_an_accepted_run_and_are_never_streamed():
    llm = text_llm("ngram")
    letters = dict.fromkeys(TOKENIZER.encode("abcdefghijklmnop"), 50.0)
    whole, ends = step_ends(llm, "Hi", greedy(logit_bias=letters))
    assert len(ends) < len(whole.text) == 24
    for end in range(3, 20):
        stop = whole.text[end - 3 : end]
        updates = list(llm.stream("Hi", greedy(logit_bias=letters, stop=["zzzzz", stop])))
        result, first = updates[-1].generation, whole.text.index(stop)
        assert "".join(update.text for update in updates) == result.text == whole.text[:first]
        assert (result.token_ids, result.finish_reason) == (whole.token_ids[: first + 3], "stop")


def test_chat_applies_the_template():
    llm, messages = text_llm(), [{"role": "user", "content": "Hi"}]
    [one], two = llm.chat(messages, greedy()), llm.chat([messages] * 2, greedy())
    assert one.prompt_token_ids == TOKENIZER.encode("u:Hi<end>a:")
    assert one.text == two[1].text == TOKENIZER.decode(one.token_ids, skip_special_tokens=True)


def test_abort_keeps_what_was_written_and_spares_the_others():
    llm = tiny_llm("tree", max_batch_size=2)
    expected = token_ids(llm.generate(PROMPTS, greedy()))
    results = [llm.submit(prompt, greedy()) for prompt in PROMPTS]
    llm.step()
    llm.abort(results[0])
    llm.abort(results[2])
    while llm.step():
        pass
    assert token_ids(results) == [expected[0][:1], expected[1], [], expected[3]]
    assert [result.finish_reason for result in results] == ["abort", "length"] * 2

    stream = llm.stream(PROMPTS[0], greedy())
    result = next(stream).generation
    stream.close()
    assert result.finish_reason == "abort"
    assert not llm.step()


def test_a_batch_mixes_prefill_and_decode():
    llm, phases = tiny_llm("eagle", prefill_chunk_size=8), []
    llm.worker.register_forward_pre_hook(
        lambda _, a: phases.append({w.phase.name for w in a[5].work})
    )
    llm.generate(PROMPTS, greedy())
    assert {"DECODE", "CHUNK", "LAST_CHUNK"} in phases


def test_statistics_count_the_bonus_token():
    stats = GenerationStats()
    for accepted in (3, 0, 1):
        stats.record(drafted=3, accepted=accepted, tokens=accepted + 1)
    assert (stats.acceptance_rate, stats.tokens_per_step) == (4 / 9, 7 / 3)
    assert stats.acceptance_by_position == [2 / 3, 1 / 3, 1 / 3]


@pytest.mark.parametrize(("forced", "per_step"), [(0, 1), (1.5, 2.5), (9, 4)])
def test_forced_acceptance(forced, per_step):
    results = tiny_llm("eagle", forced_acceptance=forced).generate(PROMPTS, greedy(max_tokens=101))
    total = GenerationStats.total(result.stats for result in results)
    assert total.tokens_per_step == pytest.approx(per_step, abs=0.12)


def test_relaxed_acceptance_holds_only_while_thinking():
    relaxed = {
        "use_relaxed_acceptance_for_thinking": True,
        "relaxed_topk": VOCAB,
        "relaxed_delta": 1,
    }
    markers = {"begin_thinking_phase_token": 0, "end_thinking_phase_token": 1}
    llm = tiny_llm("ngram", config=relaxed | markers, prefill_chunk_size=2)
    prompts, params = (
        [[0, 5, 6, 7, 8], [0, 5, 1, 7, 8]],
        greedy(logit_bias={0: -99, 1: -99}, max_tokens=60),
    )
    prompts = [prompt + list(range(2, VOCAB)) for prompt in prompts]
    thinking, done = llm.generate(prompts, params)
    plain = token_ids(tiny_llm().generate(prompts, params))
    assert thinking.stats.tokens_per_step > 3.5
    assert thinking.token_ids != plain[0]
    assert done.token_ids == plain[1]


@pytest.mark.parametrize("worker", ["eagle", "tree"])
def test_a_token_mask_can_start_in_the_middle_of_a_run(worker):
    llm = tiny_llm(worker)
    whole, ends = step_ends(llm, PROMPTS[0], greedy())
    tokens = whole.token_ids
    place = next(n for n in range(2, 24) if n not in ends and tokens[n] != 5)

    def mask(path):
        return torch.tensor([1 << 5, 0], dtype=torch.int32) if path == tokens[:place] else None

    [result] = llm.generate(PROMPTS[0], greedy(), token_mask=mask)
    assert result.token_ids[: place + 1] == [*tokens[:place], 5]
    assert (
        result.token_ids == tiny_llm().generate(PROMPTS[0], greedy(), token_mask=mask)[0].token_ids
    )


def test_a_failing_token_mask_ends_only_its_request():
    llm = tiny_llm("eagle")
    broken = llm.submit(PROMPTS[0], greedy(), token_mask=lambda path: 1 / 0)
    assert token_ids(llm.generate(PROMPTS, greedy())) == token_ids(
        tiny_llm().generate(PROMPTS, greedy())
    )
    assert broken.finish_reason == "error"
    assert "ZeroDivisionError" in broken.error


@pytest.mark.parametrize("worker", ["ngram", "vanilla", "tree"])
def test_json_schema_holds_at_every_draft_position(worker):
    pytest.importorskip("llguidance")
    flags = {"type": "array", "items": {"enum": ["aaaa", "abab"]}, "minItems": 3, "maxItems": 4}
    schema = {"type": "object", "properties": {"x": flags}, "required": ["x"]}
    schema["additionalProperties"] = False
    params = [SamplingParams(json_schema=schema, seed=seed, max_tokens=200) for seed in range(3)]
    params.append(SamplingParams(seed=3, max_tokens=20))
    results = text_llm(worker).generate(["abab aaaa"] * 4, params)
    assert token_ids(results) == token_ids(text_llm(None).generate(["abab aaaa"] * 4, params))
    for result in results[:3]:
        assert result.finish_reason == "stop"
        assert set(json.loads(result.text)["x"]) <= {"aaaa", "abab"}
    with pytest.raises(ValueError, match="json_schema"):
        text_llm(None).generate("a", SamplingParams(json_schema={"type": "nonsense"}))


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "prompt is empty"),
        ([1] * 32, {}, "32 tokens.*max_seq_len=32"),
        ([1, VOCAB], {}, f"token id {VOCAB}"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "list of token ids"),
        ("text", {}, "needs a tokenizer"),
        ([1], {"stop": "x"}, "needs a tokenizer"),
        ([1], {"logit_bias": {VOCAB: 1}}, "logit_bias has token id"),
    ],
)
def test_a_bad_request_is_refused_and_costs_the_others_nothing(prompt, options, cause):
    llm = tiny_llm(max_seq_len=32)
    other = llm.submit(PROMPTS[0], greedy())
    llm.step()
    with pytest.raises(ValueError, match=cause):
        llm.generate([PROMPTS[1], prompt], greedy(**options))
    assert [other.token_ids[:1]] == token_ids(llm.generate(PROMPTS[0], greedy(max_tokens=1)))
    while llm.step():
        pass
    assert [other.token_ids] == token_ids(llm.generate(PROMPTS[0], greedy()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"max_seq_len": 257}, "exceeds the model's 256"),
        ({"kv_cache_tokens": 8}, "kv_cache_tokens"),
        ({"dtype": "float8"}, "dtype"),
        ({"speculative_config": MTPDecodingConfig()}, "no MTP layer"),
    ],
)
def test_bad_engine_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_model(), **options)


def test_a_loaded_model_is_left_as_it_was(tmp_path):
    model = tiny_model(dtype=torch.float32, intermediate_size=1024)
    before = repr(model), model.config._attn_implementation
    expected = transformers_greedy(model, PROMPTS[0], 24)
    assert token_ids(LLM(model).generate(PROMPTS[0], greedy())) == [expected]
    assert LLM(model, dtype="bfloat16").target.dtype == torch.bfloat16
    assert (repr(model), model.config._attn_implementation) == before
    assert model.dtype == torch.float32

    model.save_pretrained(tmp_path)
    assert token_ids(LLM(tmp_path, device="cpu").generate(PROMPTS[0], greedy())) == [expected]
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config._attn_implementation != "forerun"


def test_a_long_prompt_needs_logits_only_for_each_chunks_last_row():
    llm, rows = tiny_llm("eagle", prefill_chunk_size=64), []
    llm.worker.register_forward_pre_hook(lambda _, a: rows.append((len(a[2]), len(a[3]))))
    llm.generate(random_prompts([200]), greedy(max_tokens=1))
    assert rows == [(64, 1)] * 3 + [(8, 1)]
