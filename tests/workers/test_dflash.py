"""DFlash 2 changes no token. tests/publishers checks that its drafts are the right ones."""

import json

import pytest
import torch
from safetensors.torch import save_file

from forerun import LLM, SamplingParams
from forerun.testing.probes import capture_on_cpu
from tests.engine.test_lossless import OPTIONS
from tests.models import TREE, WIDTH, acceptance_levels, random_prompts, tiny_model, token_ids
from tests.workers.test_dspark_checkpoints import MASK, z_lab

pytestmark = pytest.mark.usefixtures("no_grad")

PROMPTS = random_prompts([1, 13, 6, 2, 21])
GREEDY = SamplingParams(temperature=0, max_tokens=24)
PADDED = 50


def padded_target():
    """Two tokens wider than the drafter."""
    return tiny_model("qwen3", torch.float32, num_hidden_layers=3, vocab_size=PADDED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its selector knows what mostly follows each token, so it is right often but not always."""
    (config, weights), target = z_lab(), padded_target().requires_grad_(False)
    config["architectures"] = ["DFlash2DraftModel"]
    config["dflash_config"] |= {"conv_kernel_size": 2, "conv_group_size": 8}
    config["dflash_config"] |= {"selector_rank": WIDTH, "selector_top_k": 44}
    for name in [f"layers.{i}.{part}_conv" for i in (0, 1) for part in ("attention", "mlp")]:
        weights[f"{name}.base_kernel"] = torch.full((2, 2, WIDTH), 0.1)
        weights[f"{name}.kernel_projection.weight"] = torch.eye(16, WIDTH) / 10
    embedding, weights["norm.weight"] = target.model.embed_tokens.weight, torch.full([WIDTH], 0.1)
    gate = embedding[MASK] / embedding[MASK].norm() / (0.1 * WIDTH**0.5)
    weights["candidate_selector.hidden_projection.weight"] = gate.repeat(WIDTH, 1)
    weights["candidate_selector.predecessor_codebook"] = embedding[:-2].clone()
    weights["candidate_selector.successor_codebook"] = target.lm_head.weight[:-2].clone()
    folder = tmp_path_factory.mktemp("dflash2")
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def engine(folder, device="cpu", **options):
    config = {"decoding_type": "DFlash", "speculative_model": folder, "adaptive_draft_len": False}
    sizes = {"max_batch_size": 3, "prefill_chunk_size": 8, "max_seq_len": 64}
    return LLM(padded_target(), config | options, device=device, **sizes)


@pytest.mark.parametrize("shape", [{}, TREE])
def test_output_equals_plain_decoding(shape, folder):
    llm, plain = engine(folder, **shape), LLM(padded_target(), device="cpu")
    params = [SamplingParams(seed=i, max_tokens=24, **options) for i, options in enumerate(OPTIONS)]
    params[0] = SamplingParams(seed=0, max_tokens=24, logit_bias={PADDED - 1: 6.0})
    seeded = token_ids(llm.generate(PROMPTS, params))
    assert seeded == token_ids(plain.generate(PROMPTS, params))
    assert PADDED - 1 in seeded[0]
    results = llm.generate(PROMPTS[:3], GREEDY)
    assert token_ids(results) == token_ids(plain.generate(PROMPTS[:3], GREEDY))
    assert acceptance_levels(results) == {"zero", "partial", "full"}


@pytest.mark.parametrize(
    "options",
    [{"use_block_verification": True}, {"decoding_type": "DSpark", "adaptive_draft_len": True}],
)
def test_other_methods_the_scheduler_and_the_older_name(options, folder):
    expected = token_ids(LLM(padded_target(), device="cpu").generate(PROMPTS[1], GREEDY))
    assert token_ids(engine(folder, **options).generate(PROMPTS[1], GREEDY)) == expected


@pytest.mark.parametrize("options", [{"use_rejection_sampling": True}, TREE])
def test_replayed_steps_give_what_eager_ones_do(options, folder, native_device):
    graphed, eager = (engine(folder, native_device, **options) for _ in range(2))
    eager.core.runner.graphs = None
    if native_device.type == "cpu":
        graphed.core.runner.use_graphs(capture_on_cpu)
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=10)
    ours, theirs = (llm.generate(PROMPTS[:2], params) for llm in (graphed, eager))
    assert len(graphed.core.runner.graphs)
    assert [(r.token_ids, r.stats) for r in ours] == [(r.token_ids, r.stats) for r in theirs]
