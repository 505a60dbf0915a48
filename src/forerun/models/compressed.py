"""DeepSeek-V4's attention: a window of recent tokens, and entries that each pool a group."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.kernels.attention import AttentionKind
from forerun.models.attention import CacheKey
from forerun.models.sparse import Compressor, Indexer

Rotations = dict[str, tuple[Tensor, Tensor]]


def attend_compressed(
    attention: Any, hidden: Tensor, rotations: Rotations, host: Any, cache: CacheKey, **others: Any
) -> tuple[Tensor, None]:
    """A `Family.attend`."""
    cos, sin = rotations[attention.rope_layer_type]
    narrow = attention.q_a_norm(attention.q_a_proj(hidden))
    queries = attention.q_b_norm(attention.q_b_proj(narrow).unflatten(1, (-1, attention.head_dim)))
    queries, keys = _rotate(attention, queries, cos, sin), window_keys(attention, hidden, rotations)
    kind = AttentionKind(
        attention.scaling,
        attention.sliding_window,
        causal=attention.is_causal,
        sinks=attention.sinks,
    )
    if cache.is_draft:
        attended = host.attend(cache, queries, keys, keys, kind)
    else:
        compressor = attention.compressor and _compressor(attention, hidden, narrow, cos, sin)
        attended = host.attend_recent(cache.number, queries, keys[:, 0], kind, compressor)
    # The values were rotated, being the keys. Turning back leaves only their distance from the row.
    groups = _rotate(attention, attended, cos, -sin).reshape(
        len(hidden), attention.config.o_groups, -1
    )
    return attention.o_b_proj(attention.o_a_proj(groups).flatten(1)), None


def window_keys(attention: Any, hidden: Tensor, rotations: Rotations) -> Tensor:
    """[T, 1, D], each row's key, which is its value too."""
    keys = attention.kv_norm(attention.kv_proj(hidden))[:, None]
    return _rotate(attention, keys, *rotations[attention.rope_layer_type])


def _compressor(
    attention: Any, hidden: Tensor, narrow: Tensor, cos: Tensor, sin: Tensor
) -> Compressor:
    """The layer's compressor, and side by side with it the one that makes its indexer's keys."""
    parts, ratio, indexer = [attention.compressor], attention.compressor.compress_rate, None
    if (module := getattr(attention.compressor, "indexer", None)) is not None:
        parts.append(module)
        queries = module.q_b_proj(narrow).unflatten(1, (-1, module.head_dim))
        weights = project(module.scorer.weights_proj, hidden)
        indexer = Indexer(_rotate(module, queries, cos, sin), weights, module.index_topk)
    inputs = [project(each, hidden) for part in parts for each in (part.kv_proj, part.gate_proj)]
    # With an indexer, an entry draws on the group before its own too.
    span = ratio * len(parts)
    joined = torch.cat(inputs, dim=1).to(hidden.dtype)
    return Compressor(ratio, span, joined, partial(_pool_each, parts), indexer)


def project(linear: Any, hidden: Tensor) -> Tensor:
    """In a float16 model, transformers keeps some of these projections in float32."""
    return linear(hidden.float() if linear.weight.dtype == torch.float32 else hidden)


def _pool_each(parts: list[Any], groups: Tensor, positions: Tensor) -> Tensor:
    inputs = groups.split([2 * part.position_bias.shape[1] for part in parts], dim=-1)
    pairs = zip(parts, inputs, strict=True)
    return torch.cat([_pool(part, each, positions) for part, each in pairs], dim=1)


def _pool(part: Any, groups: Tensor, positions: Tensor) -> Tensor:
    """Each channel of an entry is a softmax-weighted sum over its group."""
    (values, gates), ratio, size = groups.chunk(2, dim=-1), part.compress_rate, part.head_dim
    gates = gates + part.position_bias.repeat(groups.shape[1] // ratio, 1)
    if groups.shape[1] > ratio:
        # A token has one set of channels for the next group's entry, and one for its own.
        values, gates = (
            torch.cat([each[:, :ratio, :size], each[:, ratio:, size:]], dim=1)
            for each in (values, gates)
        )
    weights = gates.masked_fill(positions[..., None] < 0, -torch.inf).softmax(1)
    entries = part.kv_norm((values * weights.to(values.dtype)).sum(1)).to(groups.dtype)
    rotation = part.rotary_emb(entries, positions[None, :, -ratio], layer_type="compress")
    return _rotate(part, entries[:, None], *rotation)[:, 0]


def _rotate(module: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The family's own rotary embedding, on [T, heads, D]."""
    rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb
    return rotate(rows[None], cos, sin, unsqueeze_dim=2)[0]
