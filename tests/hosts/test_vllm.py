"""The plug-in inside vLLM's engine, against vLLM alone and against our own engine."""

import pytest
import vllm

from tests.hosts.demo import NEW_TOKENS, prompts
from tests.hosts.engines import (
    BLOCK_SIZE,
    CONFIGS,
    SETTINGS,
    WIDTH_ONE,
    generate,
    generate_case,
    generate_ours,
    our_steps,
    running_vllm,
    speculating,
    steps_of,
    tokens_of,
)

pytestmark = pytest.mark.demo_model


def start_up_as_on_a_gpu(worker):
    """An eager engine on a CPU skips both."""
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    worker.model_runner.profile_run()
    warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)


def assert_same_logprobs(results, expected):
    [ours], [theirs] = results[0].outputs, expected[0].outputs
    for row, expected_row in zip(ours.logprobs, theirs.logprobs, strict=True):
        assert {token: each.logprob for token, each in row.items()} == pytest.approx(
            {token: each.logprob for token, each in expected_row.items()}, abs=1e-3
        )


@pytest.mark.parametrize("name", ["ngram", "custom", "draft_model", "mtp_with_ngrams"])
def test_a_worker_gives_vllms_output_in_our_engines_steps(name, plain):
    settings = speculating(CONFIGS[name]) | {"enable_prefix_caching": name != "custom"}
    with running_vllm(asynchronous=name == "ngram", **settings) as llm:
        results = generate(llm)
    assert tokens_of(results) == tokens_of(plain["greedy"])
    assert steps_of(results) == our_steps(name)
    assert sum(steps_of(results)) < sum(len(each) - 1 for each in tokens_of(results))


class TestTheExampleDrafters:
    @pytest.fixture(scope="class", params=["mtp", "dspark"])
    @classmethod
    def name(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, name):
        with running_vllm(asynchronous=name == "mtp", **speculating(CONFIGS[name])) as llm:
            if name == "mtp":
                llm.collective_rpc(start_up_as_on_a_gpu)
            yield llm

    @pytest.fixture
    def llm(self, engine):
        assert engine.reset_prefix_cache()
        return engine

    def test_chunked_and_then_cached_prompts_take_our_engines_steps(self, llm, name, plain):
        first, again = generate(llm), generate(llm)
        assert tokens_of(first) == tokens_of(again) == tokens_of(plain["greedy"])
        assert steps_of(first) == steps_of(again) == our_steps(name)
        assert [result.num_cached_tokens for result in again] == [BLOCK_SIZE] * 3
        accepted = {
            count
            for result in first
            for count in result.outputs[0].spec_decode_metrics.per_step_accepted
        }
        assert {0, 1, CONFIGS[name]["max_draft_len"]} <= accepted

    def test_a_cached_block_is_reused_only_where_the_drafters_cells_hold(self, llm, name):
        prompt = prompts()[0][: BLOCK_SIZE + 1]
        other = [*prompt[:-1], prompt[-1] + 1]
        # The second leaves one token to prefill, which vLLM pads to the size of a decode step.
        results = [generate(llm, [each], max_tokens=8)[0] for each in (prompt, prompt, other)]
        # An MTP cell depends on the next token.
        cached = [0, BLOCK_SIZE, 0 if name == "mtp" else BLOCK_SIZE]
        assert [result.num_cached_tokens for result in results] == cached
        assert tokens_of(results[:1]) == tokens_of(results[1:2])
        first, second = (each.outputs[0].spec_decode_metrics for each in results[:2])
        assert second.per_step_accepted == [0, *first.per_step_accepted]

    @pytest.mark.parametrize("case", ["schema", "options", "context_limit"])
    def test_vllms_options_keep_their_meaning(self, llm, plain, case):
        results = generate_case(llm, case)
        assert tokens_of(results) == tokens_of(plain[case])
        if case == "options":
            assert_same_logprobs(results, plain[case])

    def test_several_samples_each_get_drafts(self, llm, plain):
        [result] = generate(llm, prompts()[:1], n=2, temperature=0.7, top_k=1, max_tokens=8)
        assert tokens_of([result]) == [tokens_of(plain["greedy"])[0][:8]] * 2
        assert all(sum(each.spec_decode_metrics.per_step_accepted) for each in result.outputs)

    def test_an_abort_costs_the_next_request_nothing(self, llm, name, plain):
        params = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
        llm.llm_engine.add_request("gone", {"prompt_token_ids": prompts()[1]}, params)
        for _ in range(4):
            llm.llm_engine.step()
        assert llm.llm_engine.has_unfinished_requests()
        llm.llm_engine.abort_request(["gone"])
        results = generate(llm, prompts()[:1])
        assert tokens_of(results) == tokens_of(plain["greedy"])[:1]
        assert steps_of(results) == our_steps(name)[:1]

    def test_the_drafters_caches_come_out_of_vllms_budget(self, llm, name):
        layers = 30 + {"mtp": 1, "dspark": 2}[name]
        block_bytes = layers * BLOCK_SIZE * 3 * 2 * 64 * 4
        blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
        assert blocks == SETTINGS["kv_cache_memory_bytes"] // block_bytes


@pytest.mark.parametrize("name", ["mtp", "dspark"])
def test_preempted_requests_resume_with_their_drafter(name, plain):
    settings = speculating(CONFIGS[name]) | {"num_gpu_blocks_override": 7}
    with running_vllm(asynchronous=name == "dspark", **settings) as llm:
        results = generate(llm)
        [count] = [each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions"]
    assert count > 0
    assert tokens_of(results) == tokens_of(plain["greedy"])
    assert sum(steps_of(results)) <= sum(our_steps(name)) + count


def test_max_concurrency_stops_drafts_in_larger_batches(plain):
    settings = speculating(CONFIGS["mtp"] | {"max_concurrency": 1})
    with running_vllm(**settings) as llm:
        together, alone = generate(llm), generate(llm, prompts()[:1])
    assert tokens_of(together) == tokens_of(plain["greedy"])
    assert sum(steps_of(together)) < sum(our_steps("mtp")) / 2
    assert steps_of(alone) == our_steps("mtp")[:1]


def test_a_schedule_shortens_a_tree_of_width_one(plain):
    config = CONFIGS["dspark"] | WIDTH_ONE | {"max_draft_len": 7}
    with running_vllm(**speculating(config | {"draft_len_schedule": {1: 7, 4: 2}})) as llm:
        together, alone = generate(llm), generate(llm, prompts()[1:2])
    assert tokens_of(together) == tokens_of(plain["greedy"])
    [ours] = generate_ours(config, prompts()[1:2])
    assert steps_of(together)[1] > steps_of(alone)[0] == ours.stats.steps


class TestOurVerifier:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        settings = speculating(CONFIGS["mtp"], verifier="forerun")
        with running_vllm(asynchronous=True, **settings) as llm:
            llm.collective_rpc(start_up_as_on_a_gpu)
            yield llm

    def test_seeded_output_is_our_engines_without_drafts(self, llm):
        params = {"temperature": 0.8, "top_k": 40, "frequency_penalty": 0.3, "seed": 5, "n": 2}
        results = generate(llm, prompts()[:1], **params)
        expected = [list(each.token_ids) for each in generate_ours(None, prompts()[:1], **params)]
        assert tokens_of(results) == expected
        assert expected[0] != expected[1]

    def test_sampled_drafts_take_our_engines_steps(self, llm):
        params = {"temperature": 0.7, "seed": 11}
        ours, results = generate_ours(CONFIGS["mtp"], **params), generate(llm, **params)
        assert tokens_of(results) == [list(each.token_ids) for each in ours]
        assert steps_of(results) == [each.stats.steps for each in ours]

    @pytest.mark.parametrize("case", ["schema", "options", "context_limit"])
    def test_vllms_options_keep_their_meaning(self, llm, plain, case):
        results = generate_case(llm, case)
        assert tokens_of(results) == tokens_of(plain[case])
        if case == "options":
            assert_same_logprobs(results, plain[case])


@pytest.mark.parametrize("method", ["use_rejection_sampling", "use_block_verification"])
def test_our_other_rules_give_our_engines_tokens(method):
    config, params = CONFIGS["dspark"] | {method: True}, {"temperature": 0.7, "seed": 3}
    with running_vllm(**speculating(config, verifier="forerun")) as llm:
        results = generate(llm, prompts()[:1], **params)
    [ours] = generate_ours(config, prompts()[:1], **params)
    assert tokens_of(results) == [list(ours.token_ids)]
