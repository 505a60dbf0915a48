"""Tiny checkpoints in each published layout, against references that share no code with ours."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel, Qwen3Config

from forerun import LLM, DSparkDecodingConfig, SamplingParams
from tests.models import GEOMETRY, VOCAB, WIDTH, random_prompts, tiny_llm, tiny_model, token_ids
from tests.references import dspark_block, dspark_heads, record_drafts, target_features

MODEL = tiny_model("qwen3", num_hidden_layers=4)
PROMPTS = random_prompts([1, 11, 6])
PARAMS = [SamplingParams(temperature=seed, seed=seed, max_tokens=6) for seed in (0, 1, 1)]
BLOCK, RANK, MASK = 4, 6, 7
LAYERS = {"vocab_size": VOCAB, "model_type": "qwen3", **GEOMETRY}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}

pytestmark = pytest.mark.usefixtures("no_grad")


def tensors(markov=None, confidence=0, draft_vocab=VOCAB, own=("embed_tokens", "lm_head")):
    d = WIDTH
    shapes = {"fc": (d, 2 * d), "hidden_norm": (d,), "norm": (d,)}
    shapes |= {name: (draft_vocab if name == "lm_head" else VOCAB, d) for name in own}
    for index in range(2):
        layer = {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
        layer |= {"self_attn.q_proj": (d, d), "self_attn.o_proj": (d, d)}
        layer |= {"self_attn.k_proj": (16, d), "self_attn.v_proj": (16, d)}
        layer |= {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
        layer |= {"mlp.gate_proj": (48, d), "mlp.up_proj": (48, d), "mlp.down_proj": (d, 48)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    biased = {"confidence_head.proj": (1, confidence)} if confidence else {}
    if markov:
        shapes |= {
            "markov_head.markov_w1": (VOCAB, RANK),
            "markov_head.markov_w2": (draft_vocab, RANK),
        }
    if markov == "gated":
        biased["markov_head.gate_proj"] = (RANK, d + RANK)
    if markov == "rnn":
        biased["markov_head.joint_proj"] = (3 * RANK, 2 * RANK + d)
    named = {f"{name}.weight": shape for name, shape in (shapes | biased).items()}
    named |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator, dtype=torch.float64) * shape[-1] ** -0.5
        + ("norm" in name)
        for name, shape in named.items()
    }


def deepspec(markov="vanilla", with_markov=True):
    config = LAYERS | {"architectures": ["Qwen3DSparkModel"], "num_target_layers": 4}
    config |= {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, 2]}
    config |= {"markov_rank": RANK if markov else 0, "markov_head_type": markov or "vanilla"}
    config |= {"enable_confidence_head": bool(markov), "confidence_head_with_markov": with_markov}
    return config, tensors(markov, (WIDTH + RANK * with_markov) * bool(markov))


def speculators(kind, layers=LAYERS, **options):
    config = {"speculators_model_type": kind, "transformer_layer_config": layers}
    config |= {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [1, 3]}
    config |= {"draft_vocab_size": 16, **options} | (
        {"markov_rank": RANK} if kind == "dspark" else {}
    )
    weights = tensors("vanilla", WIDTH + RANK, 16) if kind == "dspark" else tensors(draft_vocab=16)
    return config, weights | {"d2t": torch.arange(16) * 2, "t2d": torch.arange(VOCAB) % 3 == 0}


def z_lab(layers=LAYERS):
    config = layers | {"architectures": ["DFlashDraftModel"], "block_size": BLOCK}
    config |= {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]}}
    return config, tensors(own=())


def load(folder, config, weights, **options):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    options = {"use_rejection_sampling": True, "adaptive_draft_len": False} | options
    settings = DSparkDecodingConfig(speculative_model=folder, **options)
    return LLM(MODEL, settings, max_batch_size=2, prefill_chunk_size=4)


@pytest.mark.parametrize(
    ("checkpoint", "first_row", "max_draft_len"),
    [
        (deepspec(), 0, None),
        (deepspec("gated", with_markov=False), 0, None),
        (deepspec("rnn"), 0, 2),
        (deepspec(None), 0, 3),
        (speculators("dspark"), 0, None),
        (speculators("dspark", sample_from_anchor=False), 1, None),
        (speculators("dflash"), 1, None),
        (z_lab(LAYERS | SLIDING), 1, None),
    ],
)
def test_drafts_equal_the_reference(checkpoint, first_row, max_draft_len, tmp_path):
    config, weights = checkpoint
    llm = load(tmp_path, config, weights, max_draft_len=max_draft_len)
    records = record_drafts(llm)
    greedy = llm.generate(PROMPTS, PARAMS)[0]
    assert [greedy.token_ids] == token_ids(tiny_llm(None, MODEL).generate(PROMPTS[0], PARAMS[0]))

    geometry = Qwen3Config(**config.get("transformer_layer_config", config))
    embed = weights.get("embed_tokens.weight", MODEL.model.embed_tokens.weight)
    head = weights.get("lm_head.weight", MODEL.lm_head.weight)
    assert len(records) > 10
    for sequence, index, drafts in records:
        features = target_features(MODEL, sequence, [0, 2])
        block = dspark_block(weights, geometry, features, sequence[-1], embed, MASK, BLOCK, True)
        tokens, survival = drafts.tokens[index].tolist(), 1
        assert len(tokens) == (max_draft_len or BLOCK - first_row)
        assert "d2t" not in weights or all(token % 3 == 0 for token in tokens)
        for depth in range(len(tokens)):
            previous = sequence[-1:] + tokens[:depth]
            logits, confidence = dspark_heads(weights, head, block[first_row:], previous)
            torch.testing.assert_close(drafts.logits[index, depth], logits, atol=1e-4, rtol=0)
            if confidence is not None:
                survival *= float(confidence.sigmoid())
                assert float(drafts.survival[index, depth]) == pytest.approx(survival, abs=1e-4)


def test_the_reference_backbone_equals_transformers():
    weights, geometry = tensors(own=()), Qwen3Config(**LAYERS)
    config = MuseGlimmerAssistantConfig(
        **GEOMETRY,
        target_layer_ids=[0, 2],
        layer_types=["full_attention"] * 2,
        rms_norm_eps=geometry.rms_norm_eps,
        rope_parameters=geometry.rope_parameters,
    )
    theirs = MuseGlimmerAssistantModel(config).double().eval()
    renamed = {
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    }
    theirs.load_state_dict({renamed.get(name, name): one for name, one in weights.items()})
    features, embed = torch.randn(9, 2 * WIDTH).double(), MODEL.model.embed_tokens.weight
    expected = theirs(
        noise_embeds=embed[[3, MASK, MASK, MASK]][None],
        context_hidden_states=features[None],
        position_ids=torch.arange(9 + BLOCK)[None],
    )[0][0]
    ours = dspark_block(weights, geometry, features, 3, embed, MASK, BLOCK)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_calibration_rescales_each_positions_confidence_logit(tmp_path):
    survivals = []
    for temperature in (1.0, 2.0):
        llm = load(tmp_path, *deepspec())
        llm.draft_model.calibrate([temperature, 1, 1, 1], [temperature - 1, 0, 0, 0])
        records = record_drafts(llm)
        llm.generate(PROMPTS[1], SamplingParams(temperature=0, max_tokens=1))
        survivals.append(records[0][2].survival[0, 0])
    assert float(survivals[1].logit()) == pytest.approx(
        float(survivals[0].logit()) / 2 + 1, abs=1e-5
    )


@pytest.mark.parametrize("fault", ["delete", "rename", "reshape"])
def test_any_damaged_tensor_fails_the_load_by_name(fault, tmp_path):
    config, weights = deepspec("rnn")
    for name in [name for name in weights if not name.startswith("layers.0")]:
        damaged = {other: tensor for other, tensor in weights.items() if other != name}
        damaged |= {
            "rename": {name + "_": weights[name]},
            "reshape": {name: weights[name][None]},
        }.get(fault, {})
        with pytest.raises(ValueError, match=name):
            load(tmp_path, config, damaged)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"architectures": ["Gemma4DSparkModel"]}, {}, "architecture Gemma4DSparkModel"),
        ({"architectures": ["DeepseekV4ForCausalLM"], "dspark_block_size": 5}, {}, "DeepSeek-V4"),
        ({"num_target_layers": 36}, {}, "layer count is 36, not 4"),
        ({"target_layer_ids": [0, 9]}, {}, r"layers \[0, 9\]"),
        ({"markov_head_type": "lstm"}, {}, "lstm"),
        ({"architectures": ["DFlashLagunaForCausalLM"]}, {}, "DFlashLagunaForCausalLM"),
        ({"architectures": ["MuseGlimmerAssistantModel"]}, {}, "MuseGlimmerAssistantModel"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, {}, "EagleLlamaForCausalLM"),
        ({"architectures": ["LlamaForCausalLM"]}, {}, "EAGLE-1"),
        ({"vocab_size": VOCAB + 1}, {}, "vocabulary is 49, not 48"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_type 'dynamic'"),
        ({"v_head_dim": 4}, {}, "v_head_dim"),
        ({"layer_types": ["linear_attention"] * 2}, {}, "layer_types"),
        ({"use_aux_hidden_state": False}, {}, "use_aux_hidden_state"),
        ({"target_hidden_size": WIDTH, "hidden_size": 16}, {}, "target_hidden_size"),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 3}}, {}, "sliding_window of 3"),
        ({"dspark_draft_topk": 49}, {}, "dspark_draft_topk"),
        (
            {"sample_from_anchor": True, "dflash_config": {"sample_from_anchor": False}},
            {},
            "sample_from_anchor",
        ),
        ({}, {"max_draft_len": 5}, "predicts 4"),
    ],
)
def test_what_cannot_run_is_refused_by_name(change, options, cause, tmp_path):
    config, weights = deepspec()
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, config | change, weights, **options)


def test_an_unknown_key_of_dflash_config_is_named(tmp_path):
    config, weights = z_lab()
    config["dflash_config"]["gain"] = 2
    with pytest.warns(UserWarning, match="has gain in dflash_config"):
        load(tmp_path, config, weights)


def test_a_pickled_mask_embedding_is_not_passed_over(tmp_path):
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match=r"mask_embedding\.pt"):
        load(tmp_path, *z_lab())
