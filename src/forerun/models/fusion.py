"""Running Llama-style decoder layers in four matrix products and a few fused kernels."""

import sys
from collections.abc import Collection, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from forerun.kernels.attention import AttentionKind
from forerun.kernels.layer import HeadNorms, gated_silu, rms_norm, rotate_heads
from forerun.models.attention import Attention, CacheKey
from forerun.models.int8 import rough_rms_norm
from forerun.models.internals import has_same_code
from forerun.models.packing import PackedLinear, Projection, Rights, is_unaltered, packed
from forerun.models.rotary import RotaryTable

# The families whose layers compute just what `FusedLayer` does. They are named, and not told by
# their parts, as others of the same parts clamp, scale or rotate differently.
FUSED_FAMILIES = {
    "llama": "LlamaDecoderLayer",
    "mistral": "MistralDecoderLayer",
    "mixtral": "MixtralDecoderLayer",
    "qwen2": "Qwen2DecoderLayer",
    "qwen3": "Qwen3DecoderLayer",
    "qwen3_moe": "Qwen3MoeDecoderLayer",
}
_OUR_OWN = Rights()
_FUSED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class FusedLayer(nn.Module):
    """What one of transformers' layers runs in place of its `forward`. The weights stay its own."""

    def __init__(self, layer: Any, rights: Rights) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._number, self._head_size = attention.layer_idx, attention.head_dim
        self._query_heads = attention.q_proj.out_features // attention.head_dim
        self._kv_heads = attention.k_proj.out_features // attention.head_dim
        window = getattr(attention.config, "sliding_window", None)
        self._kind = AttentionKind(
            scale=attention.scaling,
            window=getattr(attention, "sliding_window", window),
            causal=attention.is_causal,
        )
        # EAGLE-3's first layer has none: its rows hold the residual, and then attention's input.
        self._input_norm = layer.input_layernorm and _norm_of(layer.input_layernorm)
        self._width = attention.o_proj.out_features
        self._normalise = rms_norm
        self._mlp_norm = _norm_of(layer.post_attention_layernorm)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            self._head_norms = HeadNorms(attention.q_norm.weight, *_norm_of(attention.k_norm))
        self._qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], rights)
        self._output = Projection([attention.o_proj], rights)
        self._feed_forward: tuple[Projection, ...] = ()
        if hasattr(mlp, "gate_proj") and attention.config.hidden_act == "silu":
            gate_and_up = Projection([mlp.gate_proj, mlp.up_proj], rights)
            self._feed_forward = gate_and_up, Projection([mlp.down_proj], rights)
        else:
            speed_up(mlp, rights)
        # Not the module itself, whose weights would then have a second name.
        self._own_feed_forward = mlp.__call__

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self._qkv, self._output, *self._feed_forward

    def roughen_norms(self) -> None:
        if (weight := self._mlp_norm[0]).is_cpu and weight.dtype == torch.bfloat16:
            self._normalise = rough_rms_norm

    def heads(
        self, hidden: Tensor, rotation: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values [T, heads, D] of the layer's input [T, hidden size]."""
        query_heads, kv_heads, (cos, sin) = self._query_heads, self._kv_heads, rotation
        norm = self._input_norm
        heads = self._qkv(
            self._normalise(hidden, *norm) if norm else hidden[:, self._width :].contiguous()
        )
        heads = heads.view(hidden.shape[0], -1, self._head_size)
        heads, values = heads.split_with_sizes([query_heads + kv_heads, kv_heads], 1)
        heads = rotate_heads(heads, query_heads, cos[0], sin[0], self._head_norms)
        queries, keys = heads.split_with_sizes([query_heads, kv_heads], 1)
        return queries, keys, values

    def forward(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attn_metadata: Attention,
        draft_cache: int | None = None,
        **_: Any,
    ) -> Tensor:
        """`hidden_states` and the result are [1, T, hidden size]."""
        hidden, cache = hidden_states[0], CacheKey.of(self._number, draft_cache)
        attended = attn_metadata.attend(cache, *self.heads(hidden, position_embeddings), self._kind)
        total = self._output(attended.flatten(1))
        residual = hidden if self._input_norm else hidden[:, : self._width].contiguous()
        normed = self._normalise(total, *self._mlp_norm, residual=residual)
        if not self._feed_forward:
            return total + self._own_feed_forward(normed[None])
        gate_and_up, down = self._feed_forward
        return down.add_to(total, gated_silu(gate_and_up(normed))).unsqueeze(0)


def speed_up(model: nn.Module, rights: Rights = _OUR_OWN) -> None:
    """Readies a model for inference: fuses the layers that it can, and packs the other matrices."""
    if _can_fuse(model):
        model.fused = FusedLayer(model, rights)
        model.forward = model.fused.forward
        return
    for name, child in model.named_children():
        setattr(model, name, packed(child, rights))
        speed_up(child, rights)


def fuse_norms(drafter: nn.Module) -> None:
    """Runs each norm that is like Llama's as one kernel, where transformers launches seven."""
    for module in drafter.modules():
        if has_same_code(module, LlamaRMSNorm) and is_unaltered(module):
            module.forward = MethodType(_fused_norm, module)


def _fused_norm(norm: Any, rows: Tensor) -> Tensor:
    if rows.dtype != norm.weight.dtype or rows.dtype not in _FUSED_DTYPES:
        return type(norm).forward(norm, rows)
    return rms_norm(rows.flatten(0, -2), *_norm_of(norm)).view(rows.shape)


def refresh(modules: Iterable[nn.Module]) -> None:
    """Renews what was derived from the weights and buffers of these modules."""
    for module in modules:
        if isinstance(module, RotaryTable):
            module.refresh()
        for projection in _projections([module]):
            projection.refresh()


def quantise(modules: Collection[nn.Module]) -> None:
    """Trades precision for speed in what `speed_up` made of these modules, where the device can."""
    for module in modules:
        if isinstance(module, FusedLayer):
            module.roughen_norms()
    for projection in _projections(modules):
        projection.quantise()


def _projections(modules: Iterable[nn.Module]) -> Iterator[Projection]:
    for module in modules:
        if isinstance(module, PackedLinear | FusedLayer):
            yield from module.projections


def _norm_of(norm: Any) -> tuple[Tensor, float]:
    return norm.weight, norm.variance_epsilon


def _can_fuse(module: nn.Module) -> bool:
    """Whether this is a known layer, all of whose parts are as transformers made them."""
    home = type(module).__module__
    class_name = FUSED_FAMILIES.get(home.removeprefix("transformers.models.").partition(".")[0])
    # `getattr` raises if transformers renames the class, where comparing names would stop fusing.
    if class_name is None or type(module) is not getattr(sys.modules[home], class_name):
        return False
    makers = (home, "transformers.activations", "torch.nn.modules.activation")
    parts = [part for part in module.modules() if part is not module]
    weights = list(module.parameters())
    return (
        "forward" not in vars(module)
        # By `forward`, since libraries such as Liger replace it on the class.
        and all(
            type(part) is nn.Linear
            or {type(part).__module__, type(part).forward.__module__}.issubset(makers)
            for part in (module, *parts)
        )
        and all(map(is_unaltered, parts))
        and all(type(each) is nn.Parameter and each.dtype == weights[0].dtype for each in weights)
        and weights[0].dtype in _FUSED_DTYPES
    )
