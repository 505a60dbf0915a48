"""transformers' decoder layers, wrapped for drafters."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RotaryEmbedding,
    apply_rotary_pos_emb,
)

from forerun.models.attention import IMPLEMENTATION, Attention, CacheKey
from forerun.models.causal_lm import CausalLM


class WrappedLayer(nn.Module):
    """A `DecoderLayer`. The `wrapped` step in its tensors' names isn't stored."""

    def __init__(self, layer: nn.Module, rotary: Callable[[Tensor, Tensor], Any] | None) -> None:
        super().__init__()
        self.wrapped: Any = layer
        # A partial isn't a submodule, so its frequencies stay float32 when the layer is cast.
        self._rotary: Any = rotary and partial(rotary)

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> Tensor:
        return self.wrapped(
            hidden[None],
            position_embeddings=self._rotary and self._rotary(hidden[None], positions[None]),
            position_ids=positions[None],
            attn_metadata=attn_metadata,
            draft_cache=cache,
        )[0]

    def store(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> None:
        if (fused := getattr(self.wrapped, "fused", None)) is None:
            self(hidden, positions, attn_metadata, cache)
        else:
            _, keys, values = fused.heads(hidden, self._rotary(hidden[None], positions[None]))
            attn_metadata.store(CacheKey(True, cache), keys, values)


class WrappedLayers(nn.ModuleList):
    """A `DecoderLayer` made of several layers, of which one attends."""

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> Tensor:
        for layer in self:
            hidden = layer(hidden, positions, attn_metadata, cache)
        return hidden


class WrappedBlockLayer(WrappedLayer):
    """A `BlockLayer`, on a Qwen3 layer."""

    def store_context(
        self, context: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> None:
        attention = self.wrapped.self_attn
        heads = (1, len(context), -1, attention.head_dim)
        keys = attention.k_norm(attention.k_proj(context).view(heads))
        rotation = self._rotary(context[None], positions[None])
        keys, _ = apply_rotary_pos_emb(keys, keys, *rotation, unsqueeze_dim=2)
        values = attention.v_proj(context).view(heads)
        attn_metadata.store(CacheKey(True, cache), keys[0], values[0])


def new_target_layer(target: CausalLM) -> WrappedLayer:
    """A fresh layer of the target's own class, with full attention if the target has any."""
    layer_types = getattr(target.config, "layer_types", None) or []
    index = layer_types.index("full_attention") if "full_attention" in layer_types else 0
    if not hasattr(target.decoder, "rotary_emb"):
        raise ValueError(f"{type(target.model).__name__} has no rotary embedding, which MTP needs")
    layer = wrap_layer(target, target.config, index)
    # Distillation trains no attention sinks.
    for module in layer.modules():
        if hasattr(module, "sinks"):
            module.register_parameter("sinks", None)
    return layer


def wrap_layer(target: CausalLM, config: Any, index: int) -> WrappedLayer:
    """A fresh layer of the target's own class, as `config` describes layer `index`."""
    rotary = getattr(target.decoder, "rotary_emb", None)
    if hasattr(rotary, "mrope_section"):
        rotary = partial(_along_every_axis, rotary)
    elif rotary is not None and "layer_type" in inspect.signature(rotary.forward).parameters:
        rotary = partial(rotary, layer_type=config.layer_types[index])
    layers = target.decoder.layers
    return WrappedLayer(type(layers[min(index, len(layers) - 1)])(config, index), rotary)


def _along_every_axis(rotary: Any, hidden: Tensor, positions: Tensor) -> Any:
    """A multimodal rotary embedding takes a time, a height and a width, which text has equal."""
    return rotary(hidden, positions.expand(3, -1, -1))


def new_block_layers(
    config: Qwen3Config, target: CausalLM, causal_when_sliding: bool = False
) -> list[WrappedBlockLayer]:
    """Fresh Qwen3 layers in which each row of a block sees all the others."""
    config._attn_implementation = IMPLEMENTATION
    rotary = Qwen3RotaryEmbedding(config).to(target.device)
    layers = [Qwen3DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
    for layer in layers:
        attention = layer.self_attn
        attention.is_causal = causal_when_sliding and attention.sliding_window is not None
    return [WrappedBlockLayer(layer, rotary) for layer in layers]
