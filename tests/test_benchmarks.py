"""The whole-step and engine benchmarks' own logic. No time is looked at."""

import pytest
import torch

from benchmarks.engines import report
from benchmarks.engines.agreement import check_greedy
from benchmarks.step.__main__ import rehearse
from benchmarks.step.cases import REHEARSAL, TINY, TRANSFORMERS
from tests.models import random_prompts, tiny_model, transformers_greedy


def test_the_step_rehearsal_accepts_by_force_and_counts_each_pass(native_device):
    records = rehearse(native_device.type)
    assert [record.get("error") for record in records] == [None] * len(REHEARSAL)
    single = {one["worker"]: one for one in records if one["batch"] == 1}
    del single[TRANSFORMERS]
    plain = single.pop("plain")
    assert plain["tokens_per_step"] == 1
    assert all(3 <= one["tokens_per_step"] <= 4 for one in single.values())

    # From the shape: four attention matrices, three of the MLP, and four norms.
    width, size = TINY.target["hidden_size"], TINY.target["head_dim"]
    heads = TINY.target["num_attention_heads"] + TINY.target["num_key_value_heads"]
    layer = width * (2 * heads * size + 3 * TINY.target["intermediate_size"] + 2) + 2 * size
    head, mtp_layer = TINY.target["vocab_size"] * width, layer + 2 * width**2 + 3 * width
    assert plain["weight_bytes"] == single["n-gram"]["weight_bytes"] == 2 * (layer + width + head)
    for worker, depth in [("Eagle", 3), ("vanilla", 3), ("MTP tree", 6)]:
        drafting = single[worker]["weight_bytes"] - plain["weight_bytes"]
        assert drafting == 2 * depth * (mtp_layer + head)
    once = dict.fromkeys(["target", "DSpark context", "DSpark block", "draft head"], 1)
    assert single["DSpark"]["passes"] == once | {"confidence head": 1, "Markov bias": 7}


def test_another_models_tokens_fail_the_agreement_check():
    model, (prompt,) = tiny_model(dtype=torch.float32), random_prompts([5])
    check_greedy("right", model, prompt, transformers_greedy(model, prompt, 8))
    with pytest.raises(ValueError, match="wrong disagrees"):
        check_greedy("wrong", model, prompt, transformers_greedy(tiny_model(seed=1), prompt, 8))


def test_the_best_worker_is_compared_with_each_peers_fastest_mode():
    speeds = {
        report.TRANSFORMERS: {"plain": 10, "prompt lookup": 12, "compiled": 20},
        report.LLAMA_CPP: {"plain": 30, "prompt lookup": 120},
        report.OURS: {"plain": 80, "n-gram": 40, "MTP tree": 60},
    }
    rows = [
        {"engine": engine, "mode": mode, "tokens_per_second": speed}
        for engine, modes in speeds.items()
        for mode, speed in modes.items()
    ]
    assert list(report.ratios(rows).values()) == [0.75, 2, 0.5, 3, 8]
    assert list(report.ratios(rows[3:]).values()) == [0.75, 2, 0.5]
