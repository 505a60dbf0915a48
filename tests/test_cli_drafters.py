"""The commands find a drafter's kind, and say when it doesn't fit."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from tests.models import WIDTH, tiny_model, tiny_tokenizer
from tests.test_cli import forerun

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIT = "may not fit this target"


def untrained(folder, width, vocab_size):
    """A DFlash drafter of a target's shapes, which knows nothing of it."""
    torch.manual_seed(0)
    config = {"architectures": ["DFlashDraftModel"], "vocab_size": vocab_size, "hidden_size": width}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 64, "block_size": 4}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [1]}}
    tensors = Qwen3DecoderLayer(Qwen3Config(**config), 0).state_dict(prefix="layers.0.")
    tensors |= {"fc.weight": torch.eye(width), "hidden_norm.weight": torch.ones(width)}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | {"norm.weight": torch.randn(width)}, folder / "model.safetensors")
    return folder


@pytest.mark.demo_model
def test_generate_warns_of_a_drafter_that_does_not_fit_and_answers_alike(tmp_path, capsys):
    outputs = []
    for drafter in (untrained(tmp_path, 576, 49152), "examples/drafters/smollm2-135m-dspark"):
        options = "--drafter", drafter, "--max-tokens", 18, "--dtype", "float32"
        assert forerun("generate", DEMO_MODEL, "Why do we have seasons?", *options) is None
        outputs.append(capsys.readouterr())
    assert outputs[0].out == outputs[1].out
    assert f"{tmp_path} {FIT}" in outputs[0].err
    assert FIT not in outputs[1].err


def test_bench_names_the_kind_and_warns_too(tmp_path, capsys):
    tiny_model(dtype=torch.float32, vocab_size=257).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    options = "--drafter", untrained(tmp_path, WIDTH, 257), "--max-tokens", 2, "--every", 6
    assert forerun("bench", tmp_path / "model", *options) is None
    out, err = capsys.readouterr()
    assert "DFlash chain" in out
    assert "DFlash tree" in out
    assert FIT in err
