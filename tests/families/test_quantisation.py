"""Block-scaled FP8 loads as the weights that it stands for. Unknown quantisations are refused."""

import re

import pytest
import torch
from transformers import GenerationConfig

from forerun import LLM, SamplingParams
from forerun.checkpoints.drafter import load_drafter
from forerun.checkpoints.target import Target
from tests.families.published import write
from tests.models import CONFIGS, random_prompts

ROWS, COLUMNS = 12, 20  # They divide few of the matrices.
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}


def quantise(tensors):
    """What is stored for `tensors`, and the values that it stands for."""
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if "proj" not in name or "eh_proj" in name or weight.ndim != 2:
            continue
        bands = [band.split(COLUMNS, 1) for band in weight.split(ROWS)]
        scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in bands])
        rows, columns = (torch.arange(size) for size in weight.shape)
        each = scales[rows[:, None] // ROWS, columns // COLUMNS]
        stored[name] = (weight / each).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = scales
        values[name] = stored[name].float() * each
    return stored, values


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text", "nemotron_h"])
def test_fp8_gives_the_drafts_and_tokens_of_the_weights_it_stands_for(family, published, tmp_path):
    tiny, _ = published(family)
    stored, values = quantise(tiny.target_tensors | tiny.mtp_tensors)
    fp8 = write(
        tmp_path / "fp8", tiny.config | {"quantization_config": FP8}, {"a.safetensors": stored}
    )
    GenerationConfig(eos_token_id=[46, 47]).save_pretrained(fp8)
    wide = write(tmp_path / "wide", tiny.config, {"model.safetensors": values})

    # Three modules share the one layer's weights.
    ours, theirs = (LLM(folder, CONFIGS["vanilla"], device="cpu") for folder in (fp8, wide))
    assert ours.target.eos_token_ids == (46, 47)
    for part in (lambda llm: llm.target.model, lambda llm: llm.draft_model):
        torch.testing.assert_close(
            part(ours).state_dict(), part(theirs).state_dict(), atol=0, rtol=0
        )
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    result, expected = (llm.generate(random_prompts([5]), params)[0] for llm in (ours, theirs))
    assert result.token_ids == expected.token_ids
    assert result.stats.accepted_by_position == expected.stats.accepted_by_position
    assert result.stats.accepted


def test_a_bad_scale_is_named(published, tmp_path):
    tiny, _ = published("deepseek_v3")
    target, (stored, _) = Target(tiny.model), quantise(tiny.mtp_tensors)
    weight = "model.layers.2.mlp.experts.1.up_proj.weight"
    scale = weight + "_scale_inv"
    for options, change, fault in [
        (FP8, {scale: None}, f"{scale} is missing"),
        (FP8, {weight: None}, f"{weight} is missing"),
        (FP8, {scale: stored[scale][:1]}, f"{scale} must be [2, 2] floats"),
        (FP8, {weight: stored[weight].view(torch.int8)}, f"{weight} is torch.int8"),
        (None, {}, "is torch.float8_e4m3fn"),
    ]:
        tensors = {name: value for name, value in (stored | change).items() if value is not None}
        config = tiny.config | {"quantization_config": options}
        with pytest.raises(ValueError, match=re.escape(fault)):
            load_drafter(write(tmp_path, config, {"model.safetensors": tensors}), target)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, "ModelOpt's FP8"),
    ],
)
def test_other_quantisations_are_refused_by_name(options, name, published, tmp_path):
    tiny, _ = published("deepseek_v3")
    config = tiny.config | {"quantization_config": options}
    folder = write(tmp_path, config, {"model.safetensors": tiny.target_tensors | tiny.mtp_tensors})
    with pytest.raises(ValueError, match=f"quantised with {name}"):
        Target(folder)
    with pytest.raises(ValueError, match=f"quantised with {name}"):
        load_drafter(folder, Target(tiny.model))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_scales_that_the_config_does_not_mention_are_not_ignored(family, published, tmp_path):
    tiny, _ = published(family)
    name = next(name for name in tiny.target_tensors if name.endswith("o_proj.weight"))
    tensors = tiny.target_tensors | {name + "_scale": torch.ones(())}
    with pytest.raises(ValueError, match=r"is quantised .*o_proj\.weight_scale"):
        Target(write(tmp_path, tiny.config, {"model.safetensors": tensors}))
