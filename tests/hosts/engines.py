"""vLLM and our own engine, on the demo model in float32."""

import gc
from contextlib import contextmanager
from functools import cache
from unittest import mock

import vllm
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

from forerun.integrations.vllm import internals
from tests.hosts import demo
from tests.hosts.demo import MODEL, NEW_TOKENS, SCHEMA, prompts

BLOCK_SIZE, MAX_LEN = 32, 128
WIDTH_ONE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 1}
CONFIGS = demo.CONFIGS | {"mtp_with_ngrams": demo.CONFIGS["mtp"] | WIDTH_ONE}
SETTINGS = {
    "model": MODEL,
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": BLOCK_SIZE,
    "max_model_len": MAX_LEN,
    "max_num_seqs": 4,
    # Below every prompt's length, so that all prefill is chunked and mixes with decoding.
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2**26,
}


def speculating(config, **options):
    options |= {"config": config, "imports": ["examples.custom_worker"]}
    return {
        "speculative_config": {"method": "forerun", "speculator_options": options},
        "per_request_spec_decode_metrics": "detailed",
    }


@contextmanager
def running_vllm(asynchronous=False, **settings):
    """`asynchronous` schedules a step before the last has ended: vLLM's default, but for CPUs."""
    check = CpuPlatform.check_and_update_config

    def update(config):
        check(config)
        config.scheduler_config.async_scheduling = asynchronous

    with mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(update)):
        llm = vllm.LLM(**SETTINGS | settings, disable_log_stats=False)
    try:
        assert llm.llm_engine.vllm_config.max_concurrent_batches == 1 + asynchronous
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()


def generate(llm, token_ids=None, **params):
    params = vllm.SamplingParams(**{"temperature": 0, "max_tokens": NEW_TOKENS} | params)
    requests = [{"prompt_token_ids": each} for each in token_ids or prompts()]
    return llm.generate(requests, params, use_tqdm=False)


def tokens_of(results):
    return [list(output.token_ids) for result in results for output in result.outputs]


def steps_of(results):
    return [len(result.outputs[0].spec_decode_metrics.per_step_accepted) for result in results]


def generate_ours(config, token_ids=None, **params):
    with internals.uncompiled_modules():
        return demo.generate_ours(config, token_ids, **params)


@cache
def our_steps(name):
    return [result.stats.steps for result in generate_ours(CONFIGS[name])]


CASES = {
    "greedy": {},
    "schema": {"structured_outputs": StructuredOutputsParams(json=SCHEMA), "max_tokens": 16},
    "options": {
        "repetition_penalty": 1.3,
        "bad_words": ["Paris"],
        "logprobs": 2,
        "max_tokens": 10,
    },
    "context_limit": {"max_tokens": None, "ignore_eos": True},
}


def generate_case(llm, name):
    token_ids = prompts() if name == "greedy" else prompts()[:1]
    if name == "context_limit":
        token_ids = [(prompts()[1] * 4)[: MAX_LEN - 7]]
    return generate(llm, token_ids, **CASES[name])
