"""transformers' decoder layers, wrapped for drafters."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen3Config
from transformers.modeling_utils import local_torch_dtype
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RotaryEmbedding,
    apply_rotary_pos_emb,
)

from forerun.drafters import LayerSpec
from forerun.kernels.attention import AttentionKind
from forerun.models.assistant import assistant_layer, run_assistant_layer
from forerun.models.attention import IMPLEMENTATION, Attention, CacheKey
from forerun.models.causal_lm import CausalLM
from forerun.models.compressed import window_keys
from forerun.models.internals import float32_modules
from forerun.models.latent import hook_latent_layers
from forerun.models.rotary import with_table

_OWN_FAMILIES: dict[str, tuple[Any, Any, Any]] = {
    "llama": (LlamaConfig, LlamaDecoderLayer, LlamaRotaryEmbedding),
    "qwen3": (Qwen3Config, Qwen3DecoderLayer, Qwen3RotaryEmbedding),
}


class WrappedLayer(nn.Module):
    """A `DecoderLayer`. Its `state_dict` is that of the layer within.

    Args:
        keywords: What the layer hands on to its attention.
    """

    def __init__(
        self,
        layer: nn.Module,
        rotary: Callable[[Tensor, Tensor], Any] | None,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.wrapped: Any = layer
        self._keywords = keywords or {}
        # A partial isn't a submodule, so its frequencies stay float32 when the layer is cast.
        self._rotary: Any = rotary and partial(rotary)
        self.register_state_dict_post_hook(_without_wrapper)
        self.register_load_state_dict_pre_hook(_with_wrapper)

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int, **more: Any
    ) -> Tensor:
        output = self.wrapped(
            hidden[None],
            position_embeddings=self._rotary and self._rotary(hidden[None], positions[None]),
            position_ids=positions[None],
            attn_metadata=attn_metadata,
            draft_cache=cache,
            **self._keywords,
            **more,
        )
        return (output if isinstance(output, Tensor) else output[0])[0]

    def store(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> None:
        if (fused := getattr(self.wrapped, "fused", None)) is None:
            self(hidden, positions, attn_metadata, cache)
        else:
            _, keys, values = fused.heads(hidden, self._rotary(hidden[None], positions[None]))
            attn_metadata.store(CacheKey(True, cache), keys, values)


def _without_wrapper(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename(state, prefix + "wrapped.", prefix)


def _with_wrapper(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + "wrapped.")


def _rename(state: dict[str, Tensor], old: str, new: str) -> None:
    for name in [name for name in state if name.startswith(old)]:
        state[new + name.removeprefix(old)] = state.pop(name)


class _WithKind(NamedTuple):
    attention: Attention
    fields: Mapping[str, Any]

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        return self.attention.attend(cache, queries, keys, values, replace(kind, **self.fields))


class WrappedBlockLayer(WrappedLayer):
    """A `BlockLayer`, on a Qwen3 layer.

    Attributes:
        kind: Fields of its `AttentionKind` that transformers' layer has no way to ask for.
    """

    kind: dict[str, Any]

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int, **more: Any
    ) -> Tensor:
        attention: Any = _WithKind(attn_metadata, self.kind) if self.kind else attn_metadata
        return super().forward(hidden, positions, attention, cache, **more)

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


class WrappedStreamLayer(WrappedBlockLayer):
    """DeepSeek-V4's layer, whose rows are [T, streams * hidden size]. Its context is one stream."""

    def __init__(self, layer: Any, rotary: Any, spec: LayerSpec) -> None:
        name = layer.self_attn.rope_layer_type
        super().__init__(layer, lambda *inputs: {name: rotary(*inputs, layer_type=name)})
        layer.self_attn.is_causal = spec.causal
        self.kind = {"anchored": True} if spec.anchored else {}

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int, **more: Any
    ) -> Tensor:
        streams = hidden.unflatten(1, (self.wrapped.attn_hc.hc_mult, -1))
        return super().forward(streams, positions, attn_metadata, cache, **more).flatten(1)

    def store_context(
        self, context: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> None:
        keys = window_keys(self.wrapped.self_attn, context, self._rotary(context, positions[None]))
        attn_metadata.store(CacheKey(True, cache), keys, keys)


class _FilteredLayer(Qwen3DecoderLayer):
    """DFlash 2's. As a class of its own it is never fused."""

    def forward(self, hidden: Tensor, filters: Any, **keywords: Any) -> Tensor:
        def attend(normed: Tensor) -> Tensor:
            return self.self_attn(normed[None], attention_mask=None, **keywords)[0][0]

        total = hidden[0] + filters[0](attend, self.input_layernorm(hidden[0]))
        return (total + filters[1](self.mlp, self.post_attention_layernorm(total)))[None]


class WrappedAssistantLayer(WrappedLayer):
    """A layer with a `LayerSpec.target_cache`."""

    def forward(  # type: ignore[override]
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> Tensor:
        rotation = self._rotary(hidden, positions[:, None])
        return run_assistant_layer(self.wrapped, hidden, rotation, attn_metadata, cache)


class WrappedInputLayer(WrappedLayer):
    """EAGLE-3's first layer, whose input rows hold the residual and then what attention reads."""

    def __init__(self, layer: Any, rotary: Any, keywords: dict[str, Any], width: int) -> None:
        layer.input_layernorm, attention = None, layer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            usual = getattr(attention, name)
            setattr(attention, name, nn.Linear(width, usual.out_features, usual.bias is not None))
        super().__init__(layer, rotary, keywords)

    def forward(  # type: ignore[override]
        self, hidden: Tensor, positions: Tensor, attn_metadata: Attention, cache: int
    ) -> Tensor:
        layer, width = self.wrapped, self.wrapped.hidden_size
        if hasattr(layer, "fused"):
            return super().forward(hidden, positions, attn_metadata, cache)
        residual, joined = hidden[None, :, :width], hidden[None, :, width:]
        rotation = self._rotary(residual, positions[None])
        attended, _ = layer.self_attn(
            joined, rotation, None, attn_metadata=attn_metadata, draft_cache=cache, **self._keywords
        )
        total = residual + attended
        return (total + layer.mlp(layer.post_attention_layernorm(total)))[0]


def make_layer(target: CausalLM, spec: LayerSpec) -> WrappedLayer:
    """A fresh layer, in the target's dtype and on its device."""
    if target.ring_shapes and (spec.model_type or "layer_types" not in spec.options):
        raise ValueError(
            f"a {target.config.model_type} model's residual has several streams, which only its "
            "own DSpark or MTP layers can read"
        )
    with local_torch_dtype(target.dtype), target.device:
        if spec.target_cache is not None:
            return WrappedAssistantLayer(*assistant_layer(target, spec))
        return _own_layer(target, spec) if spec.model_type else _target_layer(target, spec)


def _own_layer(target: CausalLM, spec: LayerSpec) -> WrappedLayer:
    config_type, layer_type, rotary_type = _OWN_FAMILIES[str(spec.model_type)]
    config = config_type(**copy.deepcopy(dict(spec.options)), attn_implementation=IMPLEMENTATION)
    layer = (_FilteredLayer if spec.filtered else layer_type)(config, spec.index)
    rotary = with_table(rotary_type(config), getattr(target.decoder, "rotary_emb", None))
    layer.self_attn.is_causal, layer.self_attn.sliding_window = spec.causal, spec.window
    # Qwen3's attention passes its window on by itself, and Llama's knows of none.
    keywords = {"sliding_window": spec.window} if spec.model_type == "llama" else {}
    if spec.attention_input_size:
        return WrappedInputLayer(layer, rotary, keywords, spec.attention_input_size)
    wrapped = WrappedBlockLayer(layer, rotary, keywords)
    wrapped.kind = {"anchored": True} if spec.anchored else {}
    if spec.sinks:
        sinks = nn.Parameter(torch.zeros(config.num_attention_heads))
        layer.self_attn.attention_sink_bias = wrapped.kind["sinks"] = sinks
    return wrapped


def _target_layer(target: CausalLM, spec: LayerSpec) -> WrappedLayer:
    config, options = copy.copy(target.config), dict(spec.options)
    has_sinks = options.pop("attention_sinks", True)
    for name, value in options.items():
        setattr(config, name, value)
    rotary = getattr(target.decoder, "rotary_emb", None)
    if hasattr(rotary, "mrope_section"):
        rotary = partial(_along_every_axis, rotary)
    elif rotary is not None and "layer_type" in inspect.signature(rotary.forward).parameters:
        rotary = partial(rotary, layer_type=config.layer_types[spec.index])
    elif rotary is None and not options:
        raise ValueError(f"{type(target.model).__name__} has no rotary embedding, which MTP needs")
    layers = target.decoder.layers
    layer = type(layers[min(spec.index, len(layers) - 1)])(config, spec.index)
    for module in layer.modules():
        if hasattr(module, "sinks") and not has_sinks:
            module.register_parameter("sinks", None)
        # A distilled head attends to every token, as nothing would train its indexer.
        if hasattr(module, "indexer") and "indexer_types" not in options:
            module.indexer = None
    hook_latent_layers(layer, config.model_type)
    # As in the target: rounding a router's scores would change the choice of experts.
    precise = float32_modules(target.model)
    for name, tensor in layer.state_dict(keep_vars=True).items():
        if any(part in name for part in precise) and tensor.dtype.itemsize < 4:
            tensor.data = tensor.data.float()
    if target.ring_shapes:
        return WrappedStreamLayer(layer, target.decoder.rotary_emb, spec)
    return WrappedLayer(layer, rotary)


def _along_every_axis(rotary: Any, hidden: Tensor, positions: Tensor) -> Any:
    """A multimodal rotary embedding takes a time, a height and a width, which text has equal."""
    return rotary(hidden, positions.expand(3, -1, -1))
