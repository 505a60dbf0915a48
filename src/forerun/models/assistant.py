"""Gemma 4's decoder layers as an assistant runs them: on the target's cache, storing nothing."""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from forerun.drafters import LayerSpec
from forerun.kernels.attention import AttentionKind
from forerun.models.attention import Attention, CacheKey
from forerun.models.causal_lm import CausalLM

_IMPLEMENTATION = "forerun_assistant"
_FAMILIES: dict[Any, tuple[Any, Any]] = {
    "gemma4_text": (gemma4.Gemma4TextDecoderLayer, gemma4.Gemma4TextRotaryEmbedding),
    "gemma4_unified_text": (
        unified.Gemma4UnifiedTextDecoderLayer,
        unified.Gemma4UnifiedTextRotaryEmbedding,
    ),
}


def assistant_layer(target: CausalLM, spec: LayerSpec) -> tuple[nn.Module, Any]:
    """A layer with no keys or values of its own, and its rotary embedding."""
    if target.ranks is not None:
        raise ValueError("Gemma 4's assistant can't read a cache under tensor_parallel")
    options = copy.deepcopy({**spec.options, "model_type": spec.model_type})
    config = AutoConfig.for_model(**options, attn_implementation=_IMPLEMENTATION)
    layer_type, rotary_type = _FAMILIES[spec.model_type]
    layer = layer_type(config, spec.index)
    attention = layer.self_attn
    own = config.num_attention_heads // attention.num_key_value_groups, attention.head_dim
    heads, cell_size = target.cache_shapes[spec.target_cache or 0]
    if own != (heads, cell_size // 2):
        raise ValueError(
            f"the assistant's layer {spec.index} reads {own[0]} KV heads of {own[1]} channels, but "
            f"the target's layer {spec.target_cache} has {heads} of {cell_size // 2}"
        )
    return layer, partial(rotary_type(config), layer_type=config.layer_types[spec.index])


def run_assistant_layer(
    layer: nn.Module, hidden: Tensor, rotation: Any, attn_metadata: Attention, cache: int
) -> Tensor:
    return layer(
        hidden,
        shared_kv_states=defaultdict(lambda: (hidden.new_empty(0),) * 2),
        position_embeddings=rotation,
        read_cache=partial(attn_metadata.read, CacheKey(False, cache)),
    )


def _attend(
    module: nn.Module,
    queries: Tensor,
    *_: Any,
    read_cache: Any,
    scaling: float,
    sliding_window: int | None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, F, D]. A request's F nodes attend as more heads of its one row."""
    attended = read_cache(queries.flatten(1, 2), AttentionKind(scaling, sliding_window))
    return attended.unflatten(1, queries.shape[1:3]).transpose(1, 2), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
