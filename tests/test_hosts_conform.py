"""Our engine and the minimal one pass the conformance kit, and hosts with a slip in them don't."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from forerun import (
    LLM,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    SamplingParams,
    TargetParts,
    build_drafter,
    get_spec_worker,
)
from forerun.checkpoints.drafter import load_drafter
from forerun.checkpoints.target import Target
from forerun.testing import CHECKS, Reference, Subject, check_drafts, check_failures
from tests.models import token_ids

ROOT = Path(__file__).parents[1]
FIXED = {"max_draft_len": 3, "adaptive_draft_len": False}
CONFIGS = {
    "mtp": MTPDecodingConfig(**FIXED).resolve(1),
    "dspark": DSparkDecodingConfig(use_dynamic_tree=True, **FIXED).resolve(4),
}


def save(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dict(tensors), folder / "model.safetensors")
    return str(folder)


def our_engine(method, folder):
    reference = Reference.tiny(method)
    target = Target(save(folder / "target", *reference.target), "float64", "cpu")
    drafter = load_drafter(save(folder / "drafter", *reference.drafter), target)

    def run(worker, prompts, params):
        options = {
            "max_batch_size": max(3, len(prompts) // 4),
            "prefill_chunk_size": 8 + len(prompts) * 2,
        }
        return token_ids(
            LLM(target, worker, draft_model=drafter, **options).generate(prompts, params)
        )

    return Subject(get_spec_worker(CONFIGS[method]), run, target.vocab_size, reference)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_our_engine_conforms(check, tmp_path):
    # Failing at every operation of a tree's step in turn would take a minute.
    check(our_engine("mtp" if check is check_failures else "dspark", tmp_path))


def test_our_engine_drafts_as_the_reference_does_with_mtp(tmp_path):
    check_drafts(our_engine("mtp", tmp_path))


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/minimal_engine.py"))


def minimal_engine(example, method, slip=lambda engine, layer: None, has_reference=True):
    reference = Reference.tiny(method)
    engine = example["Engine"](*reference.target)
    drafter = engine.load_drafter(*reference.drafter)
    slip(engine, getattr(drafter.layers[-1], "block", drafter.layers[-1]))

    def run(worker, prompts, params):
        return engine.generate(worker, drafter, list(zip(prompts, params, strict=True)))[0]

    return Subject(get_spec_worker(CONFIGS[method]), run, 12, reference if has_reference else None)


def returns_zeros(engine, layer):
    layer.register_forward_hook(lambda layer, inputs, output: output * 0)


def hands_over_states_before_the_norm(engine, layer):
    norm, engine.norm = engine.norm, torch.nn.Identity()
    engine.lm_head = torch.nn.Sequential(norm, engine.lm_head)
    engine.lm_head.weight = engine.lm_head[1].weight


SLIPS = {
    "no residual": lambda engine, layer: layer.register_forward_hook(
        lambda layer, inputs, output: output - inputs[0]
    ),
    "another theta": lambda engine, layer: setattr(layer, "theta", 1e4),
    "the target's cache": lambda engine, layer: setattr(layer, "first_cache", 0),
    "an unloaded norm": lambda engine, layer: layer.input_layernorm.weight.fill_(1),
    "states before the norm": hands_over_states_before_the_norm,
}


@pytest.mark.parametrize("method", CONFIGS)
def test_the_minimal_engine_drafts_as_the_reference_does(example, method):
    check_drafts(minimal_engine(example, method))


@pytest.mark.parametrize("method", CONFIGS)
def test_a_dead_drafter_fails_even_with_no_reference(example, method):
    with pytest.raises(AssertionError, match="the drafter is dead"):
        check_drafts(minimal_engine(example, method, returns_zeros, has_reference=False))


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("slip", SLIPS)
def test_a_subtly_wrong_drafter_fails(example, method, slip):
    with pytest.raises(AssertionError, match="against the reference"):
        check_drafts(minimal_engine(example, method, SLIPS[slip]))


def test_a_layer_may_take_its_own_tensors():
    class Fused(torch.nn.Module):
        def load_weights(self, weights):
            self.taken = dict(weights)

    reference = Reference.tiny("dspark")
    parts = TargetParts(
        reference.target[0], torch.nn.Embedding(12, 32), torch.nn.Linear(32, 12), lambda _: Fused()
    )
    config, tensors = reference.drafter
    drafter = build_drafter(config, tensors, parts)
    name = "self_attn.q_proj.weight"
    assert drafter.layers[1].taken[name] is tensors[f"layers.1.{name}"]
    assert F.mse_loss(drafter.fc.weight, tensors["fc.weight"]) == 0
    with pytest.raises(ValueError, match=r"layers\.2\.x is unexpected"):
        build_drafter(config, {**tensors, "layers.2.x": torch.ones(1)}, parts)


@pytest.mark.demo_model
@pytest.mark.parametrize("method", CONFIGS)
def test_format_1_drafts_what_it_did_when_it_was_written(method, tmp_path, demo_target):
    config = json.loads((ROOT / f"tests/data/format-1-{method}.json").read_text())
    tensors = load_file(ROOT / f"examples/drafters/smollm2-135m-{method}/model.safetensors")
    options = {"speculative_model": save(tmp_path / "drafter", config, tensors)} | FIXED
    llm, updates = LLM(demo_target, type(CONFIGS[method])(**options), max_batch_size=1), []
    with llm.watch(updates.append):
        llm.generate([504, 3575, 282, 4649, 314], SamplingParams(temperature=0, max_tokens=8))
    assert [update.next_drafts for update in updates] == RELEASED_DRAFTS[method]


@pytest.fixture(scope="module")
def demo_target():
    return Target("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", "cpu")


# What the release that wrote format 1 drafts with these tensors.
RELEASED_DRAFTS = {
    "mtp": [
        [30, 7042, 314],
        [3575, 282, 7042],
        [2240, 281, 7042],
        [30, 7042, 314],
    ],
    "dspark": [
        [28, 3575, 282],
        [657, 314, 1343],
        [314, 3807, 281],
        [3995, 2240, 282],
        [4649, 28, 351],
    ],
}
