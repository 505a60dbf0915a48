"""transformers' recurrent layers, run over packed rows on a host's states."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

RECURRENT_LAYER = "linear_attention"


class Recurrence(Protocol):
    """The `recurrence` of a hybrid's `attn_metadata`. `RecurrentPass` describes the arguments."""

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Runs a layer's causal convolution."""

    def scan(self, layer: int, *inputs: Tensor, delta_rule: bool) -> Tensor:
        """Runs a layer's recurrence on its queries, keys, values, log decays and rates."""


def _convolved(mixer: Any, inputs: Tensor, recurrence: Recurrence) -> Tensor:
    weight, bias = mixer.conv1d.weight[:, 0], mixer.conv1d.bias
    return ACT2FN[mixer.activation](recurrence.convolve(mixer.layer_idx, inputs, weight, bias))


def _gated_delta_net(mixer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    if hasattr(mixer, "in_proj_qkvz"):
        # Qwen3-Next interleaves its projections by key head.
        projected = mixer.in_proj_qkvz(hidden[None]), mixer.in_proj_ba(hidden[None])
        *parts, gates, rates, steps = (
            part[0].flatten(1) for part in mixer.fix_query_key_value_ordering(*projected)
        )
        mixed = torch.cat(parts, dim=1)
    else:
        mixed, gates = mixer.in_proj_qkv(hidden), mixer.in_proj_z(hidden)
        rates, steps = mixer.in_proj_b(hidden), mixer.in_proj_a(hidden)

    mixed = _convolved(mixer, mixed, recurrence)
    pairs, values = mixed.split([2 * mixer.key_dim, mixer.value_dim], dim=1)
    pairs = pairs.unflatten(1, (2, -1, mixer.head_k_dim)).float()
    queries, keys = (pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
    outputs = recurrence.scan(
        mixer.layer_idx,
        queries * mixer.head_k_dim**-0.5,
        keys,
        values.unflatten(1, (-1, mixer.head_v_dim)),
        -mixer.A_log.float().exp() * F.softplus(steps.float() + mixer.dt_bias),
        rates.sigmoid(),
        delta_rule=True,
    )
    gated = mixer.norm(outputs.flatten(0, 1), gates.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(gated.view(len(hidden), -1))


def _mamba2(mixer: Any, hidden: Tensor, recurrence: Recurrence) -> Tensor:
    width, group_width = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    gates, mixed, steps = mixer.in_proj(hidden).split([width, mixer.conv_dim, mixer.num_heads], 1)
    mixed = _convolved(mixer, mixed, recurrence)
    values, keys, queries = mixed.split([width, group_width, group_width], dim=1)
    values = values.unflatten(1, (mixer.num_heads, -1)).float()
    # JSON has no infinity, so a config may say 1e308, which `clamp` refuses for float32.
    limits = (min(limit, torch.finfo(torch.float32).max) for limit in mixer.time_step_limit)
    steps = F.softplus(steps.float() + mixer.dt_bias).clamp(*limits)
    outputs = recurrence.scan(
        mixer.layer_idx,
        queries.unflatten(1, (mixer.n_groups, -1)),
        keys.unflatten(1, (mixer.n_groups, -1)),
        values,
        -mixer.A_log.float().exp() * steps,
        steps,
        delta_rule=False,
    )
    outputs = outputs + mixer.D[:, None] * values
    return mixer.out_proj(mixer.norm(outputs.flatten(1), gates).to(hidden.dtype))


Mix = Callable[[Any, Tensor, Recurrence], Tensor]

# For each model type, what runs its recurrent layers: [T, hidden size] to the same.
HYBRIDS: dict[str, Mix] = {
    "qwen3_next": _gated_delta_net,
    "qwen3_5_text": _gated_delta_net,
    "qwen3_5_moe_text": _gated_delta_net,
    "nemotron_h": _mamba2,
}


def hook_recurrent_layers(decoder: nn.Module, model_type: str) -> None:
    """Makes a hybrid's recurrent layers call `attn_metadata.recurrence`, and not their cache."""
    if model_type in HYBRIDS:
        for module in decoder.modules():
            if isinstance(getattr(module, "conv1d", None), nn.Conv1d):
                module.forward = partial(_forward, HYBRIDS[model_type], module)


def _forward(
    mix: Mix, mixer: nn.Module, hidden_states: Tensor, *, attn_metadata: Any, **others: Any
) -> Tensor:
    return mix(mixer, hidden_states[0], attn_metadata.recurrence)[None]
