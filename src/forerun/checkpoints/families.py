"""How each published family stores its MTP layers. docs/models.md says how to add one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


def _full_attention(config: Any, module: int) -> dict[str, Any]:
    """One full-attention layer, with experts if the model has any."""
    return {
        "layer_types": ["full_attention"],
        "mlp_layer_types": ["sparse"],
        "first_k_dense_replace": 0,
    }


@dataclass(frozen=True)
class MTPFamily:
    """Where a checkpoint keeps its MTP tensors, and how they combine. The defaults are DeepSeek's.

    A module has one decoder layer, or several. In its names, `{first}` and `{last}` stand for the
    prefixes of its first and its last.

    Attributes:
        model_types: transformers' names for the targets' text models.
        layers: What a decoder layer's prefix has before its number.
        continues_numbering: Whether those numbers follow the target's layers, or start at 0.
        enorm, hnorm, eh_proj, norm: The stored names of those parts of `MTPModule`.
        hidden_first: Whether the state precedes the embedding in the projection's input.
        chains_states: Whether each module reads the state of the one before, the first that of the
            target after its final norm. If not, all read the target's from before that norm.
        norms_like: The module of the target's decoder that the three norms are copies of. It
            sets their epsilon, and whether they scale by their weight or by one plus it.
        count_key: The key of `config.json` that has the number of modules.
        layer_options: Given the target's config and a module's index, the options in which that
            module's layers differ. A list has one entry per layer; `layer_types` is required.
        renames: Parts of transformers' names within a layer, and what is stored in their place.
        copies: Optional tensors that repeat the target's embedding and head, and aren't read.
    """

    model_types: tuple[str, ...]
    layers: str = "model.layers."
    continues_numbering: bool = True
    enorm: str = "{first}enorm"
    hnorm: str = "{first}hnorm"
    eh_proj: str = "{first}eh_proj"
    norm: str = "{last}shared_head.norm"
    hidden_first: bool = False
    norms_like: str = "norm"
    count_key: str = "num_nextn_predict_layers"
    layer_options: Callable[[Any, int], dict[str, Any]] = _full_attention
    renames: Mapping[str, str] = field(default_factory=dict)
    copies: tuple[str, ...] = ("embed_tokens.weight", "shared_head.head.weight", "lm_head.weight")
    chains_states: bool = True

    def layer_number(self, name: str) -> int | None:
        """The number in the prefix of a decoder layer's tensor."""
        match = re.match(rf"{re.escape(self.layers)}(\d+)\.", name)
        return int(match[1]) if match else None

    def owns(self, name: str, target_layers: int) -> bool:
        """Whether a stored tensor is one of the MTP modules', and not the target's."""
        if (number := self.layer_number(name)) is not None:
            return number >= target_layers or not self.continues_numbering
        parts = (self.enorm, self.hnorm, self.eh_proj, self.norm)
        return name.startswith(tuple(part + "." for part in parts))


def _exaone_options(config: Any, module: int) -> dict[str, Any]:
    layer_type = (getattr(config, "mtp_layer_types", None) or config.layer_types)[module]
    windows = getattr(config, "mtp_sliding_windows", None)
    window = windows[module] if windows else config.sliding_window
    # An MTP layer always rotates its keys, but transformers' layer only does so if it slides.
    if layer_type == "full_attention":
        window = config.max_position_embeddings
    return {
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["dense"],
        "sliding_window": window,
    }


def _indexed_attention(config: Any, module: int) -> dict[str, Any]:
    return _full_attention(config, module) | {"indexer_types": ["full"]}


_DEEPSEEK_V4_NAMES = {
    "self_attn.": "attn.",
    "sinks": "attn_sink",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "mlp.": "ffn.",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}

_QWEN = MTPFamily(
    ("qwen3_next",),
    layers="mtp.layers.",
    continues_numbering=False,
    enorm="mtp.pre_fc_norm_embedding",
    hnorm="mtp.pre_fc_norm_hidden",
    eh_proj="mtp.fc",
    norm="mtp.norm",
)

FAMILIES = (
    MTPFamily(("deepseek_v3", "kimi_k2")),  # transformers reads the second as the first
    MTPFamily(("deepseek_v32", "glm_moe_dsa"), layer_options=_indexed_attention),
    # `StoredStreams` knows the tensors outside its layers.
    MTPFamily(
        ("deepseek_v4",),
        layers="mtp.",
        continues_numbering=False,
        layer_options=lambda config, module: {
            "layer_types": ["sliding_attention"],
            "mlp_layer_types": ["moe"],
        },
        renames=_DEEPSEEK_V4_NAMES,
        copies=(".emb.tok_emb.weight", ".embed.weight", ".head.weight"),
    ),
    MTPFamily(("glm4_moe", "glm4_moe_lite")),
    _QWEN,
    replace(
        _QWEN, model_types=("qwen3_5_text", "qwen3_5_moe_text"), count_key="mtp_num_hidden_layers"
    ),
    replace(_QWEN, model_types=("exaone_moe",), layer_options=_exaone_options),
    MTPFamily(
        ("nemotron_h",),
        layers="mtp.layers.",
        continues_numbering=False,
        norm="{last}final_layernorm",
        norms_like="norm_f",
        layer_options=lambda config, module: {"layer_types": config.mtp_layers_block_type},
    ),
    MTPFamily(
        ("mimo_v2_flash",),
        layers="model.mtp.layers.",
        continues_numbering=False,
        norm="{last}final_layernorm",
        layer_options=lambda config, module: {
            "layer_types": ["sliding_attention"],
            "mlp_layer_types": ["dense"],
        },
        renames={"post_attention_layernorm": "pre_mlp_layernorm", "sinks": "attention_sink_bias"},
        chains_states=False,
    ),
)


def family_of(model_type: str) -> MTPFamily | None:
    return next((family for family in FAMILIES if model_type in family.model_types), None)
