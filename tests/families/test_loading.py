"""Reading published MTP checkpoints: strictly, sparingly, and with nothing to set."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from forerun import LLM, MTPDecodingConfig, NGramDecodingConfig, SamplingParams
from forerun.checkpoints.drafter import default_config, load_drafter, load_speculation
from forerun.checkpoints.families import MTPFamily
from forerun.checkpoints.mtp import load_mtp
from forerun.checkpoints.target import Target
from tests.families.published import LAYOUTS, Published, new_model, saved, write
from tests.models import CONFIGS, WIDTH, random_prompts, tiny_model, transformers_greedy

PROMPT = random_prompts([9])[0]
GREEDY = SamplingParams(temperature=0, max_tokens=12)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def write_one_file(folder, config, tensors):
    return write(folder, config, {"model.safetensors": tensors})


@pytest.fixture
def transformers_log():
    records, handler = [], logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logger = logging.getLogger("transformers")
    logger.addHandler(handler)
    yield records
    logger.removeHandler(handler)


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_model_speculates_by_default_and_loads_quietly(family, published, transformers_log):
    target = Target(published(family)[1])
    assert not [message for message in transformers_log if "LOAD REPORT" in message]
    assert "ForCausalLM" in type(target.model).__name__
    worker, drafter = load_speculation(target, default_config(target))
    assert (worker.config.mode, worker.config.max_draft_len) == ("eagle", 3)
    assert drafter.vocabulary.embed is target.model.get_input_embeddings()
    assert drafter.vocabulary.head is target.model.get_output_embeddings()


def test_other_unused_tensors_are_still_reported(published, tmp_path, transformers_log):
    tiny, _ = published("deepseek_v3")
    Target(tiny.write(tmp_path, tiny.mtp_tensors | {"model.stray.weight": torch.ones(2)}))
    assert any("model.stray.weight" in message for message in transformers_log)


def test_several_modules_default_to_one_draft_each(published):
    target = Target(published("deepseek_v3", 2)[1])
    worker, _ = load_speculation(target, default_config(target))
    assert (worker.config.mode, worker.config.max_draft_len) == ("vanilla", 2)


@pytest.mark.parametrize("family", LAYOUTS)
def test_any_tensor_deleted_renamed_or_reshaped_is_named(family, published, tmp_path):
    tiny, _ = published(family)
    target = Target(tiny.model)
    for name, tensor in tiny.mtp_tensors.items():
        others = {key: value for key, value in tiny.mtp_tensors.items() if key != name}
        for change, fault in [
            ({}, "is missing"),
            ({name + "s": tensor}, "is missing"),
            ({name: tensor[None]}, "has shape"),
        ]:
            folder = write_one_file(tmp_path, tiny.config, others | change)
            with pytest.raises(ValueError, match=f"{re.escape(name)} {fault}"):
                load_drafter(folder, target)
    extra = tiny.layout.prefix.format(tiny.layout.first_number) + "extra.weight"
    folder = write_one_file(tmp_path, tiny.config, tiny.mtp_tensors | {extra: torch.ones(1)})
    with pytest.raises(ValueError, match=f"{extra} is unexpected"):
        load_drafter(folder, target)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text", "nemotron_h"])
@pytest.mark.parametrize(("declared", "stored"), [(2, 1), (1, 2), (0, 1)])
def test_a_wrong_layer_count_shows_both(family, declared, stored, published, tmp_path):
    tiny, _ = published(family, stored)
    key = tiny.layout.count_key
    config = tiny.text_config | {key: declared}
    config = tiny.config | {"text_config": config} if tiny.layout.wrapper else config
    folder = write_one_file(tmp_path, config, tiny.mtp_tensors)
    with pytest.raises(ValueError, match=f"{key}={declared} .* tensors for {stored} MTP layer"):
        load_drafter(folder, Target(tiny.model))


def test_a_checkpoint_that_lost_its_mtp_layer_says_so(published, tmp_path):
    tiny, _ = published("glm4_moe")
    target = Target(write_one_file(tmp_path, tiny.config, tiny.target_tensors))
    with pytest.raises(ValueError, match=r"num_nextn_predict_layers=1 .* no MTP layer"):
        LLM(target, MTPDecodingConfig())
    with pytest.warns(UserWarning, match="no MTP layer: drafting with n-grams"):
        assert default_config(target) == NGramDecodingConfig(
            use_dynamic_tree=True, max_draft_len=10
        )


def test_a_model_with_no_mtp_layer_is_told_what_to_do(published, tmp_path):
    tiny, _ = published("qwen3_next")
    folder = write_one_file(tmp_path, tiny.config, tiny.target_tensors)
    for model in [folder, tiny.model, tiny_model()]:
        target = Target(model)
        assert default_config(target) == NGramDecodingConfig(
            use_dynamic_tree=True, max_draft_len=10
        )
        with pytest.raises(ValueError, match=r"no MTP layer: .*forerun distill"):
            LLM(target, MTPDecodingConfig())


def test_only_the_shards_with_mtp_tensors_are_read(published, tmp_path):
    tiny, whole = published("deepseek_v3")
    target = Target(tiny.model)
    copies = ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"]
    shards = {
        "target.safetensors": tiny.target_tensors,
        "copies.safetensors": {name: torch.ones(48, WIDTH) for name in copies},
        "mtp.safetensors": tiny.mtp_tensors,
    }
    folder = write(tmp_path, tiny.config, shards)
    (tmp_path / "target.safetensors").unlink()
    (tmp_path / "copies.safetensors").unlink()
    assert_same_weights(load_drafter(folder, target), load_drafter(whole, target))

    write_one_file(tmp_path, tiny.config, dict(list(tiny.mtp_tensors.items())[1:]))
    Path(tmp_path / "model.safetensors").replace(tmp_path / "mtp.safetensors")
    with pytest.raises(ValueError, match=f"{next(iter(tiny.mtp_tensors))} is missing from mtp"):
        load_drafter(folder, target)


def test_a_head_that_was_exported_alone(published, tmp_path):
    tiny, whole = published("deepseek_v3")
    target = Target(tiny.model)
    tensors = {k.replace("layers.2.", "layers.0."): v for k, v in tiny.mtp_tensors.items()}
    folder = write_one_file(tmp_path, tiny.config | {"num_hidden_layers": 1}, tensors)
    _, drafter = load_speculation(target, default_config(target, folder))
    assert_same_weights(drafter, load_drafter(whole, target))
    with pytest.raises(ValueError, match="is for a deepseek_v3 model, not a glm4_moe one"):
        load_drafter(folder, Target(published("glm4_moe")[0].model))


def test_experts_that_are_stored_stacked(published, tmp_path):
    tiny, whole = published("qwen3_5_moe_text")
    target, stem = Target(tiny.model), "mtp.layers.0.mlp.experts."
    tensors = dict(tiny.mtp_tensors)
    gate, up, down = (
        torch.stack([tensors.pop(f"{stem}{expert}.{part}_proj.weight") for expert in range(4)])
        for part in ("gate", "up", "down")
    )
    tensors |= {stem + "gate_up_proj": torch.cat([gate, up], dim=1), stem + "down_proj": down}
    folder = write_one_file(tmp_path, tiny.config, tensors)
    assert_same_weights(load_drafter(folder, target), load_drafter(whole, target))


def test_a_loaded_multimodal_model_runs_as_its_text_model(published):
    tiny, folder = published("qwen3_5_text")
    model = type(tiny.whole_model).from_pretrained(folder)
    result = LLM(model, CONFIGS["tree"]).generate(PROMPT, GREEDY)[0]
    assert result.token_ids == transformers_greedy(model, PROMPT, 12)
    assert result.stats.accepted


def test_bfloat16_keeps_the_routers_bias_precise(published):
    tiny, folder = published("glm4_moe")
    llm = LLM(folder, CONFIGS["eagle"], dtype="bfloat16")
    layer = llm.draft_model.layers[0].block.wrapped
    stored = tiny.mtp_tensors["model.layers.2.mlp.gate.e_score_correction_bias"]
    assert torch.equal(layer.mlp.gate.e_score_correction_bias.cpu(), stored)
    assert layer.mlp.experts.down_proj.dtype == torch.bfloat16
    assert llm.generate(PROMPT, GREEDY)[0].stats.accepted


def test_a_recurrent_mtp_layer_is_refused(tmp_path):
    tiny = Published("nemotron_h", mtp_layers_block_type=["linear_attention", "moe"])
    with pytest.raises(ValueError, match=r"linear_attention.* must have one attention layer"):
        LLM(tiny.write(tmp_path), MTPDecodingConfig())


def test_a_family_from_outside(tmp_path):
    """MiMo-7B's layout, on the Qwen2 layers that it has. The state comes first."""
    family = MTPFamily(
        ("qwen2",),
        layers="model.mtp_layers.",
        continues_numbering=False,
        enorm="{first}token_layernorm",
        hnorm="{first}hidden_layernorm",
        eh_proj="{first}input_proj",
        norm="{last}final_layernorm",
        hidden_first=True,
    )
    model, prefix = new_model("qwen2"), "model.mtp_layers.0."
    layer = new_model("qwen2", 1, branch_scale=0.1).model.layers[0]
    tensors = layer.state_dict(prefix=prefix)
    for norm in ("token", "hidden", "final"):
        tensors[f"{prefix}{norm}_layernorm.weight"] = torch.ones(WIDTH)
    tensors[prefix + "input_proj.weight"] = torch.eye(WIDTH, 2 * WIDTH).roll(WIDTH, 1)
    config, target_tensors = saved(model)
    folder = write_one_file(tmp_path, config, target_tensors | tensors)
    target = Target(folder)

    def accepted(family):
        llm = LLM(target, CONFIGS["eagle"], draft_model=load_mtp(folder, target, family))
        result = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=30))[0]
        assert result.token_ids == transformers_greedy(model, PROMPT, 30)
        return result.stats.accepted

    assert accepted(family) > 5 + accepted(replace(family, hidden_first=False))
    with pytest.raises(ValueError, match="no drafter of a layout that Forerun knows for a qwen2"):
        load_mtp(folder, target)
