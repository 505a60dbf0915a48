"""A Llama checkpoint, written as a bfloat16 GGUF file that takes token ids."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel


def write_gguf(model: PreTrainedModel, path: Path, tokenizer: Any = None) -> None:
    """llama.cpp's server needs a `tokenizer`, of byte-level BPE, even to be given token ids."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only Llama models with unscaled rotary embeddings can be converted")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        _add_tokenizer(writer, tokenizer, config.vocab_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied head isn't listed, and llama.cpp then ties it too.
    for name, parameter in model.named_parameters():
        weight, new_name = parameter.detach(), names.get_name(name, (".weight", ".bias"))
        if ".q_proj." in name or ".k_proj." in name:
            weight = _interleave_halves(weight, config.head_dim)
        if weight.ndim == 1:
            writer.add_tensor(new_name, weight.float().numpy())  # its norms take only float32
        else:
            raw = weight.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(new_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, vocab_size: int) -> None:
    texts = {token: text for text, token in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([texts.get(token, f"[PAD{token}]") for token in range(vocab_size)])
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in range(vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def _interleave_halves(weight: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half, and llama.cpp rotates neighbours."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
