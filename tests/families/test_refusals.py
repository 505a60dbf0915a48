"""A target that the engine couldn't run exactly is refused at load, and told why."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

from forerun.checkpoints.target import Target
from tests.models import tiny_model

LLAMA_4 = {"intermediate_size_mlp": 16, "num_local_experts": 2}
UNCHUNKED = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2}
T5 = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "vocab_size": 8}


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("doge", {}, "uses `attention_mask`"),
        ("llama4_text", LLAMA_4, "chunked_attention layers"),
        ("llama4_text", LLAMA_4 | UNCHUNKED, "scaled by the cache's length"),
        ("llama", {"attention_chunk_size": 4}, "chunked_attention layers"),
        ("llama", {"index_topk": 8}, "a sparse attention indexer"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("minimax", {"num_local_experts": 2}, "linear_attention layers"),
        ("phimoe", {"num_local_experts": 2, "sliding_window": 4}, "sliding window of 4"),
        ("diffllama", {}, "exactly once in each layer"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("bert", {}, "bidirectional"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "count from 0"),
        ("bloom", {}, "another attention back end"),
    ],
)
def test_an_unsupported_architecture_is_refused(family, options, reason):
    with pytest.raises(ValueError, match=reason):
        Target(tiny_model(family, torch.float32, **options))


def test_a_config_is_refused_before_any_weight_is_read(tmp_path):
    AutoConfig.for_model("llama4_text").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="chunked_attention layers"):
        Target(tmp_path)


def test_a_model_that_is_no_causal_language_model_is_refused():
    with pytest.raises(ValueError, match="encoder-decoder"):
        Target(AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", **T5)))
    with pytest.raises(ValueError, match="no language-model head"):
        Target(AutoModel.from_config(tiny_model().config))


def test_a_model_that_was_spread_out_or_quantised_by_another_library_is_refused():
    model = tiny_model()
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="one device, not on cpu, meta"):
        Target(model)
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ValueError, match="quantised with gptq"):
        Target(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("layer", "change", "reason"),
    [
        (1, lambda rows: rows + 1e-3 * rows.cumsum(1), "between tokens outside its attention"),
        (0, lambda rows: rows + torch.arange(rows.shape[1])[:, None], "position_ids"),
    ],
)
def test_what_no_config_shows_is_found_by_running_the_model(layer, change, reason, dtype):
    model = tiny_model(dtype=dtype)
    model.model.layers[layer].input_layernorm.register_forward_hook(
        lambda module, arguments, rows: change(rows)
    )
    with pytest.raises(ValueError, match=reason):
        Target(model)


def test_the_users_hybrid_is_left_as_it_was(published):
    model, ids = published("qwen3_next")[0].model, torch.arange(9)[None]
    before = model(ids).logits
    Target(model)
    assert torch.equal(model(ids).logits, before)
