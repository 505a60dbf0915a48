"""The plug-in inside SGLang's server, against SGLang alone and against our own engine."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from tests.hosts import demo
from tests.hosts.demo import NEW_TOKENS, QUESTIONS, SCHEMA, generate_ours, prompts, tokenizer
from tests.hosts.serving import asking
from tests.hosts.sglang_server import (
    MAX_LEN,
    POOL_BYTES,
    BanRecentTokens,
    reported,
    running_sglang,
    steps_of,
    tokens_of,
)

pytestmark = pytest.mark.demo_model

TREE = {"use_dynamic_tree": True, "max_total_draft_tokens": 8, "dynamic_tree_max_topK": 3}
CONFIGS = {
    name + suffix: config | shape | {"adaptive_draft_len": False}
    for name, config in demo.CONFIGS.items()
    for suffix, shape in {"": {}, "_tree": TREE}.items()
}


def processing(spoil=-1):
    extra = {"custom_logit_processor": BanRecentTokens.to_str()}
    return {"extra": extra, "custom_params": {"spoil": spoil}, "max_new_tokens": 12}


LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2}
CASES = {
    "schema": {"json_schema": json.dumps(SCHEMA), "max_new_tokens": 16},
    "regex": {"regex": r"The (city|capital) of France is [A-O][a-z]{3,6}\.", "max_new_tokens": 16},
    "options": {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logit_bias": {"7042": -100, "2": 12},
        "min_new_tokens": 9,
        "max_new_tokens": 12,
        "extra": LOGPROBS | {"token_ids_logprob": [5, 6], "logprob_start_len": 20},
    },
    "stop": {"stop": " is"},
    "processor": processing(),
    "scoring": {"max_new_tokens": 0, "extra": LOGPROBS | {"logprob_start_len": 0}},
    "context_limit": {"max_new_tokens": 7, "ignore_eos": True},
}


def generate_case(server, name):
    token_ids = (prompts()[1] * 4)[: MAX_LEN - 8] if name == "context_limit" else prompts()[0]
    return server.generate([token_ids], **CASES[name])


def logprobs_of(results, kind=""):
    def flatten(value):
        return [x for each in value for x in flatten(each)] if isinstance(value, list) else [value]

    info = results[0]["meta_info"]
    return flatten([info[name] for name in sorted(info) if re.match(f"{kind}.*logprobs$", name)])


def our_steps(name, token_ids=None, **params):
    return [result.stats.steps for result in generate_ours(CONFIGS[name], token_ids, **params)]


def next_turn(results):
    return [prompts()[0] + tokens_of(results)[0] + demo.encode(["Why?"])[0][-9:]]


@pytest.fixture(scope="module")
def alone():
    """What SGLang gives by itself, with the plug-in installed."""
    with running_sglang() as server:
        results = {name: generate_case(server, name) for name in CASES}
        results["greedy"] = server.generate()
        assert "spec_verify_ct" not in results["greedy"][0]["meta_info"]
        return results | {"cells": server.http.get("/server_info").json()["max_total_num_tokens"]}


@pytest.mark.parametrize("name", ["ngram", "ngram_tree", "custom", "draft_model"])
def test_a_worker_gives_sglangs_output_in_our_engines_steps(name, alone):
    with running_sglang(CONFIGS[name], disable_radix_cache=name == "custom" or None) as server:
        # One at a time, as what n-grams learn from other requests depends on the schedule.
        results = server.generate(prompts()[1:2])
    assert tokens_of(results) == tokens_of(alone["greedy"])[1:2]
    assert steps_of(results) == our_steps(name, prompts()[1:2])
    assert steps_of(results)[0] < len(tokens_of(results)[0]) - 1


class TestTheExampleDrafters:
    @pytest.fixture(scope="class", params=["mtp_tree", "dspark"])
    @classmethod
    def name(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, name):
        with running_sglang(CONFIGS[name]) as server:
            yield server

    @pytest.fixture
    def server(self, running):
        running.forget()
        return running

    def test_chunked_and_then_cached_prompts_take_our_engines_steps(self, server, name, alone):
        first, again = server.generate(), server.generate()
        assert tokens_of(first) == tokens_of(again) == tokens_of(alone["greedy"])
        assert steps_of(first) == steps_of(again) == our_steps(name)
        assert min(reported(again, "cached_tokens")) >= min(map(len, prompts())) - 2

    def test_a_cell_is_reused_only_where_the_drafters_holds(self, server, name):
        longer = next_turn(server.generate(prompts()[:1]))
        results = server.generate(longer, max_new_tokens=12)
        assert reported(results, "cached_tokens")[0] >= len(prompts()[0]) + NEW_TOKENS - 2
        assert steps_of(results) == our_steps(name, longer, max_tokens=12)
        other = [prompts()[0][:10] + prompts()[0]]
        # An MTP cell depends on the next token.
        cached = reported(server.generate(other, max_new_tokens=1), "cached_tokens")
        assert cached == [9 if name == "mtp_tree" else 10]

    @pytest.mark.parametrize("case", CASES)
    def test_sglangs_options_keep_their_meaning(self, server, alone, case):
        results = generate_case(server, case)
        assert tokens_of(results) == tokens_of(alone[case])
        assert reported(results, "finish_reason") == reported(alone[case], "finish_reason")
        # Under any algorithm, SGLang adds an output logprob to a request for no tokens.
        kind = "input" if case == "scoring" else ""
        expected = pytest.approx(logprobs_of(alone[case], kind), abs=1e-3)
        assert logprobs_of(results, kind) == expected

    def test_requests_with_different_options_share_a_batch(self, server, alone):
        cases = ["schema", "options", "processor", "regex"]
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda case: generate_case(server, case), cases))
        for case, result in zip(cases, results, strict=True):
            assert tokens_of(result) == tokens_of(alone[case])
            assert logprobs_of(result) == pytest.approx(logprobs_of(alone[case]), abs=1e-3)

    def test_seeded_output_is_our_engines_without_drafts(self, server, name):
        params = {"temperature": 0.8, "top_p": 0.9, "min_p": 0.02}
        results = server.generate(prompts()[:1], sampling_seed=5, **params)
        [expected] = generate_ours(None, prompts()[:1], seed=5, **params)
        assert tokens_of(results) == [list(expected.token_ids)]
        assert steps_of(results) == our_steps(name, prompts()[:1], seed=5, **params)

    def test_top_p_is_a_share_of_the_whole_distribution_beside_top_k(self, server):
        params = {"temperature": 1.5, "top_k": 4, "top_p": 0.5, "sampling_seed": 1}
        results = server.generate(extra=LOGPROBS | {"top_logprobs_num": 4}, **params)
        shares_of_the_top = []
        for tokens, rows in zip(
            tokens_of(results), reported(results, "output_top_logprobs"), strict=True
        ):
            for token, best in zip(tokens, rows, strict=True):
                probs = [math.exp(logprob) for logprob, _, _ in best]
                likelier = sum(probs[: [each for _, each, _ in best].index(token)])
                assert likelier <= 0.5
                shares_of_the_top.append(likelier / sum(probs))
        assert max(shares_of_the_top) > 0.5

    def test_several_samples_differ_and_each_gets_drafts(self, server):
        results = server.generate(prompts()[:1], n=2, temperature=1, ignore_eos=True)
        first, second = tokens_of(results)
        assert first != second
        assert all(reported(results, "spec_num_proposed_drafts"))

    def test_unusable_logits_end_their_request_and_no_other(self, server, alone):
        with ThreadPoolExecutor() as pool:
            spoiled = pool.submit(server.post, prompts()[0], **processing(spoil=3))
            results = server.generate(prompts()[1:2])
        assert spoiled.result().status_code == 500
        assert "unusable" in spoiled.result().text
        assert tokens_of(results) == tokens_of(alone["greedy"])[1:2]

    @pytest.mark.parametrize(
        ("params", "word"),
        [
            ({"beam_width": 2}, "beam"),
            ({"extra": {"return_sampling_mask": True}}, "return_sampling_mask"),
            ({"extra": {"token_indices_to_pool": [3]}, "max_new_tokens": 0}, "plug-in.*_to_pool"),
        ],
    )
    def test_a_request_is_refused_by_name(self, server, params, word):
        reply = server.post(prompts()[0], **params)
        assert reply.status_code == 400
        assert re.search(word, reply.text, re.IGNORECASE)

    def test_the_drafters_caches_come_out_of_sglangs_budget(self, server, name, alone):
        caches, spare = {"mtp_tree": (1, 4 * 6), "dspark": (2, 4 * 7)}[name]
        layer_bytes = 3 * 2 * 64 * 4
        left = POOL_BYTES - spare * caches * layer_bytes
        cells = server.http.get("/server_info").json()["max_total_num_tokens"]
        assert cells == left // ((30 + caches) * layer_bytes)
        assert alone["cells"] == POOL_BYTES // (30 * layer_bytes)


@pytest.mark.parametrize(("name", "page_size"), [("mtp", 1), ("dspark_tree", 4)])
def test_retracted_requests_resume_with_their_drafter(name, page_size, alone):
    tight = {"max_total_tokens": 136, "schedule_conservativeness": 0.01, "page_size": page_size}
    with running_sglang(CONFIGS[name], **tight) as server:
        results, single = server.generate(), server.generate(prompts()[:1])
    retractions = sum(reported(results, "num_retractions"))
    assert retractions > 0
    assert tokens_of(results) == tokens_of(alone["greedy"])
    assert sum(steps_of(results)) <= sum(our_steps(name))
    assert steps_of(single) == our_steps(name)[:1]


def test_cells_that_the_drafter_sat_out_stay_out_of_the_radix_cache(alone):
    with running_sglang(CONFIGS["mtp"] | {"max_concurrency": 1}) as server:
        together = server.generate([prompts()[0]] * 3)
        longer = next_turn(together)
        results = server.generate(longer, max_new_tokens=12)
    assert tokens_of(together) == tokens_of(alone["greedy"])[:1] * 3
    assert min(steps_of(together)) > our_steps("mtp")[0]
    assert reported(results, "cached_tokens")[0] < len(prompts()[0]) + NEW_TOKENS // 2
    assert steps_of(results) == our_steps("mtp", longer, max_tokens=12)


def test_the_draft_scheduler_changes_no_token(alone):
    with running_sglang(demo.CONFIGS["dspark"] | TREE) as server:
        results, constrained = server.generate(), generate_case(server, "schema")
    assert tokens_of(results) == tokens_of(alone["greedy"])
    assert tokens_of(constrained) == tokens_of(alone["schema"])


def test_block_verification_gives_our_engines_tokens():
    config = CONFIGS["dspark"] | {"use_block_verification": True}
    with running_sglang(config) as server:
        results = server.generate(prompts()[:1], temperature=0.7, sampling_seed=3)
    [ours] = generate_ours(config, prompts()[:1], temperature=0.7, seed=3)
    assert tokens_of(results) == [list(ours.token_ids)]


def test_a_target_with_sliding_windows_gives_sglangs_output(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    config = Gemma2Config(
        vocab_size=len(tokenizer()), sliding_window=5, initializer_range=0.5, **sizes
    )
    config.hidden_act = config.hidden_activation
    config.attn_logit_softcapping = None  # SGLang's attention for a CPU ignores it
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    results = []
    for speculation in (None, CONFIGS["ngram_tree"]):
        settings = {"model_path": tmp_path, "disable_hybrid_swa_memory": True}
        with running_sglang(speculation, **settings) as server:
            results.append(server.generate(ignore_eos=True, extra=LOGPROBS))
    assert tokens_of(results[1]) == tokens_of(results[0])
    assert logprobs_of(results[1]) == pytest.approx(logprobs_of(results[0]), abs=1e-3)


class TestAnOpenAiClientOnTwoRanks:
    """The installed command, as the manual has it."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        demo.save_with_even_heads(folder)
        settings = {"model_path": folder, "tp_size": 2, "max_total_tokens": 1024}
        variables = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        with running_sglang(CONFIGS["dspark_tree"], variables, forks=False, **settings) as server:
            yield server

    @pytest.fixture
    def ask(self, server):
        return asking(server.address)

    @pytest.fixture
    def texts(self, alone):
        return [result["text"] for result in alone["greedy"]]

    def test_the_ranks_take_our_engines_steps(self, server):
        assert steps_of(server.generate()) == our_steps("dspark_tree")

    def test_concurrent_requests_get_the_plain_text(self, ask, texts):
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(ask, QUESTIONS))
        assert [reply.choices[0].message.content for reply in replies] == texts

    def test_a_stream_adds_up_to_the_plain_text(self, ask, texts):
        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(QUESTIONS[0], stream=True)]
        assert "".join(pieces) == texts[0]
        assert 2 < len(pieces) < NEW_TOKENS

    def test_a_disconnect_ends_its_request_and_no_other(self, server, ask, texts):
        options = {"max_tokens": 80, "extra_body": {"ignore_eos": True}}
        server.forget()
        with ask(QUESTIONS[2], stream=True, **options) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert ask(QUESTIONS[1]).choices[0].message.content == texts[1]
        # What it had generated is left in the radix cache, and that isn't all that it asked for.
        [whole] = generate_ours(None, prompts()[2:], max_tokens=80, ignore_eos=True)
        results = server.generate([prompts()[2] + list(whole.token_ids)], max_new_tokens=1)
        assert 0 <= reported(results, "cached_tokens")[0] - len(prompts()[2]) < 70
        server.forget()
