"""Sizing the KV cache from a GPU's free memory. The CPU stands in with a given number of bytes."""

import pytest
import torch
from transformers import Qwen3Config

from forerun import LLM, SamplingParams, hf_generate
from forerun.engine import memory
from forerun.engine.memory import CacheDemand, fit_cache, step_bytes
from forerun.host import WorkerNeeds
from forerun.integrations import hf
from tests.models import random_prompts, tiny_llm, tiny_model, token_ids

CELL = 1000
FLEXIBLE = CacheDemand(max_batch_size=4, max_seq_len=4096, min_seq_len=512, overhang=5)
FIXED = FLEXIBLE._replace(min_seq_len=4096)
# Of `tiny_model`: 2 layers, 2 KV heads, keys and values of 8, float64.
TARGET_CELL = 2 * 2 * 16 * 8


@pytest.fixture
def leave_spare(monkeypatch):
    def leave(spare):
        monkeypatch.setattr(memory, "has_own_memory", lambda device: True)
        monkeypatch.setattr(memory, "step_bytes", lambda *arguments, **keywords: 1 << 20)
        free = spare + memory.FIXED_HEADROOM + (2 << 20)
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)

    return leave


def cells_of(llm):
    return llm.core.runner.attention.cache.pages.free_pages * 16


@pytest.mark.parametrize(
    ("demand", "spare_cells", "expected"),
    [
        (FLEXIBLE, 10**6, (4 * 4112, 4096)),  # all that the batch can use, in whole pages
        (FLEXIBLE, 20_010, (10_000, 4096)),  # its share
        (FLEXIBLE, 4800, (2400, 2395)),  # the default limit gives way
        (FLEXIBLE, 600, (528, 523)),  # but only so far
        (FIXED, 4800, (4112, 4096)),  # the caller's limit outranks the share
    ],
)
def test_the_cache_takes_its_share_within_what_is_useful(demand, spare_cells, expected):
    assert fit_cache(demand, spare_cells * CELL, CELL, 0.5) == expected


@pytest.mark.parametrize(("demand", "spare_cells"), [(FIXED, 4111), (FLEXIBLE, 527), (FIXED, -9)])
def test_too_little_for_one_sequence_is_refused(demand, spare_cells):
    with pytest.raises(ValueError, match=f"one sequence of {demand.min_seq_len} tokens needs"):
        fit_cache(demand, spare_cells * CELL, CELL, 0.5)


def test_headroom_covers_the_logits_and_the_widest_activation():
    config = Qwen3Config(hidden_size=4096, intermediate_size=12288)
    sizes = {"vocab_size": 151_936, "item_bytes": 2, "recurrent_layers": 0}
    plain = step_bytes(config, WorkerNeeds(), batch=1, chunk_size=8192, **sizes)
    assert 8192 * 3 * 12288 * 2 < plain < 4 << 30
    trees = step_bytes(config, WorkerNeeds(max_drafts=31), batch=128, chunk_size=1, **sizes)
    assert 2 * 128 * 32 * 151_936 * 2 < trees < 8 << 30


@pytest.mark.parametrize(
    ("worker", "cell"),
    # DSpark's layers keep their 2 KV heads, where the target's and MTP's have 1.
    [(None, 256), ("eagle", 256 + 128), ("vanilla", 256 + 3 * 128), ("dspark", 256 + 2 * 256)],
)
def test_the_drafters_caches_count_at_their_own_size(worker, cell, leave_spare):
    model, prompts = tiny_model(num_key_value_heads=1), random_prompts([3, 18])
    params = SamplingParams(seed=0, max_tokens=6)
    expected = tiny_llm(worker, model).generate(prompts, params)
    leave_spare(640 * cell)
    llm = tiny_llm(worker, model, free_gpu_memory_fraction=1)
    assert cells_of(llm) == 640
    assert (
        sum(pool[16:].nbytes for pool in llm.core.runner.attention.cache._layers.values())
        == 640 * cell
    )
    assert token_ids(llm.generate(prompts, params)) == token_ids(expected)


def test_the_share_depends_on_who_else_may_use_the_gpu(leave_spare, tmp_path):
    leave_spare(1600 * TARGET_CELL)
    model = tiny_model()
    model.save_pretrained(tmp_path)
    assert cells_of(LLM(tmp_path, device="cpu")) == 1440
    assert cells_of(LLM(model)) == 800
    for options, cells in [({}, 320), ({"kv_cache_tokens": 256}, 256)]:
        loop = hf_generate(None, **options)
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=1, custom_generate=loop)
        assert cells_of(hf._SETUPS[model].llm) == cells


def test_the_default_limit_shrinks_to_the_cache_with_a_warning(leave_spare):
    leave_spare(1280 * TARGET_CELL)
    model = tiny_model(max_position_embeddings=4096)
    with pytest.warns(UserWarning, match="max_seq_len is 637, not 4096"):
        llm = tiny_llm("ngram", model)
    (result,) = llm.generate(random_prompts([630]))
    assert (len(result.token_ids), result.finish_reason) == (7, "length")
    with pytest.raises(ValueError, match="max_seq_len=637"):
        llm.submit(random_prompts([637])[0])
    with pytest.raises(ValueError, match="one sequence of 4096 tokens"):
        LLM(model, max_seq_len=4096)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"free_gpu_memory_fraction": 1.5}, "at most 1"),
        ({"free_gpu_memory_fraction": 0.5, "kv_cache_tokens": 256}, "excludes kv_cache_tokens"),
        ({"free_gpu_memory_fraction": 0.5}, "needs a CUDA device"),
    ],
)
def test_a_fraction_that_cant_be_honoured_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_model(), **options)


@pytest.mark.gpu
def test_two_engines_that_could_each_fill_the_gpu_both_run():
    # 512 KiB a token, so 512 GiB for all slots.
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 32)
    geometry = {"num_hidden_layers": 32, "head_dim": 128, "max_position_embeddings": 2048}
    model = tiny_model(dtype=torch.bfloat16, **heads, **geometry).cuda()
    first, second = (LLM(model, max_batch_size=512) for _ in range(2))
    assert cells_of(second) < cells_of(first) < 512 * 2048
    for llm in (first, second):
        (result,) = llm.generate(random_prompts([600]), SamplingParams(max_tokens=8))
        assert result.finish_reason == "length"
