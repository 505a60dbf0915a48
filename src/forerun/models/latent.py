"""Attention modules that transformers' hook can't serve: latent, sparse and compressed ones.

Each gets another `forward`, which runs the module's own projections, norms and rotations over
packed rows, and leaves all that concerns other tokens to the host.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forerun.kernels.attention import AttentionKind
from forerun.kernels.sparse import Selection
from forerun.models.attention import CacheKey, latent_values
from forerun.models.compressed import attend_compressed, project
from forerun.models.packing import is_unaltered
from forerun.models.quantised import matrix_of
from forerun.models.sparse import Indexer


class _UnpackedLinear(nn.Linear):
    """A layer whose weight is read in every pass, and so must not be packed."""


def _attend_latent(
    attention: Any,
    hidden: Tensor,
    rotation: tuple[Tensor, Tensor],
    host: Any,
    cache: CacheKey,
    prev_topk_indices: Selection | None = None,
    **others: Any,
) -> tuple[Tensor, Selection | None]:
    """MLA with `kv_b_proj` absorbed: its key half into the queries, its value half into the output.

    Args:
        prev_topk_indices: The layer before's selection, for a layer that has no indexer.
    """
    rank, plain_size = attention.kv_lora_rank, attention.qk_nope_head_dim
    if attention.q_lora_rank is None:
        queries = attention.q_proj(hidden)
    else:
        queries = attention.q_b_proj(narrow := attention.q_a_layernorm(attention.q_a_proj(hidden)))
    queries = queries.unflatten(1, (attention.num_heads, -1))
    joined = attention.kv_a_proj_with_mqa(hidden)[:, None]
    is_interleaved = getattr(attention.config, "rope_interleave", True)
    rotated_queries, rotated_keys = _rotate(
        attention, queries[..., plain_size:], joined[..., rank:], rotation, is_interleaved
    )
    keys = torch.cat([attention.kv_a_layernorm(joined[..., :rank]), rotated_keys], dim=-1)
    up = _up_projection(attention, hidden).unflatten(0, (attention.num_heads, -1))
    absorbed = torch.einsum("thd,hdr->thr", queries[..., :plain_size], up[:, :plain_size])
    queries = torch.cat([absorbed, rotated_queries], dim=-1)

    kind, cells, selection = AttentionKind(attention.scaling), keys[:, 0], None
    choice: Indexer | Selection | None = prev_topk_indices
    if getattr(attention, "indexer", None) is not None:
        choice, index_keys = _index(attention.indexer, hidden, narrow, rotation)
        cells = torch.cat([cells, index_keys], dim=-1)
    if choice is None:
        latents = host.attend(cache, queries, keys, latent_values(keys, rank), kind)
    else:
        latents, selection = host.attend_selected(cache, queries, cells, rank, kind, choice)
    values = torch.einsum("thr,hdr->thd", latents, up[:, plain_size:])
    return attention.o_proj(values.flatten(1)), selection


def _index(
    indexer: Any, hidden: Tensor, narrow: Tensor, rotation: tuple[Tensor, Tensor]
) -> tuple[Indexer, Tensor]:
    """Returns the indexer's keys [T, D] too. Its scales are left out, as they change no order."""
    queries = indexer.wq_b(narrow).unflatten(1, (-1, indexer.head_dim))
    keys, size = indexer.k_norm(indexer.wk(hidden))[:, None], indexer.qk_rope_head_dim
    is_interleaved = indexer.config.model_type == "glm_moe_dsa"
    rotated = _rotate(indexer, queries[..., :size], keys[..., :size], rotation, is_interleaved)
    queries, keys = (
        torch.cat([first, whole[..., size:]], dim=-1)
        for first, whole in zip(rotated, (queries, keys), strict=True)
    )
    weights = project(indexer.weights_proj, hidden)
    selects_once = getattr(indexer.config, "index_share_for_mtp_iteration", False)
    return Indexer(queries, weights, indexer.index_topk, selects_once), keys[:, 0]


def _rotate(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    rotation: tuple[Tensor, Tensor],
    is_interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """The family's own rotary embedding, on [T, heads, D]."""
    home = sys.modules[type(module).__module__]
    rotate = home.apply_rotary_pos_emb_interleave if is_interleaved else home.apply_rotary_pos_emb
    queries, keys = rotate(queries[None], keys[None], *rotation, unsqueeze_dim=2)
    return queries[0], keys[0]


def _up_projection(attention: Any, hidden: Tensor) -> Tensor:
    """The matrix of `kv_b_proj`. A quantised or adapted layer shows it by running the identity."""
    linear = attention.kv_b_proj
    if type(linear) is _UnpackedLinear and _is_plain(linear):
        return linear.weight
    if getattr(attention, "widened", None) is None:
        with torch.inference_mode(False):
            size = attention.num_heads * (attention.qk_nope_head_dim + attention.v_head_dim)
            attention.widened = hidden.new_empty(attention.kv_lora_rank, size)
        _widen(attention)
    return attention.widened.T


def _is_plain(linear: Any) -> bool:
    return type(linear.weight) is nn.Parameter and is_unaltered(linear)


@torch.no_grad()
def _widen(attention: Any) -> None:
    widened = attention.widened
    widened.copy_(matrix_of(attention.kv_b_proj, len(widened), widened.dtype, widened.device).T)


def refresh_widened(model: nn.Module) -> None:
    """Catches up with a change to the weights."""
    for module in model.modules():
        if isinstance(getattr(module, "widened", None), Tensor):
            _widen(module)


class Family(NamedTuple):
    """How a model type's attention runs.

    Attributes:
        attend: Takes the module, its input [T, hidden size], the position embeddings, the host,
            the cache and the layer's other keywords. Returns its output, and a selection.
        is_sparse: Whether it needs a `SparseAttention`.
        hands_on: Whether the module returns its selection, for the next layer's.
    """

    attend: Callable[..., tuple[Tensor, Selection | None]]
    is_sparse: bool = False
    hands_on: bool = False


LATENT_FAMILIES = {
    "deepseek_v3": Family(_attend_latent),
    "kimi_k2": Family(_attend_latent),  # transformers 5.17 leaves this type on Kimi's V3 layers
    "glm4_moe_lite": Family(_attend_latent),
    "deepseek_v32": Family(_attend_latent, is_sparse=True),
    "glm_moe_dsa": Family(_attend_latent, is_sparse=True, hands_on=True),
    "deepseek_v4": Family(attend_compressed, is_sparse=True),
}


def is_sparse(model_type: str) -> bool:
    return model_type in LATENT_FAMILIES and LATENT_FAMILIES[model_type].is_sparse


def hook_latent_layers(layers: nn.Module, model_type: str) -> None:
    """Replaces the `forward` of each attention module in `layers`, if their family has a row."""
    if (family := LATENT_FAMILIES.get(model_type)) is None:
        return
    for module in layers.modules():
        attention: Any = getattr(module, "self_attn", None)
        if attention is not None and _is_transformers_own(attention):
            attention.forward = partial(_forward, family, attention)
            if type(linear := getattr(attention, "kv_b_proj", None)) is nn.Linear:
                linear.__class__ = _UnpackedLinear


def _is_transformers_own(attention: nn.Module) -> bool:
    """Another's `forward` may compute anything, so it must go through the hook, or be refused."""
    maker = type(attention).forward.__module__
    return maker.startswith("transformers.models.") and "forward" not in vars(attention)


def _forward(
    family: Family,
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    *,
    attn_metadata: Any,
    draft_cache: int | None = None,
    **others: Any,
) -> tuple[Any, ...]:
    cache = CacheKey.of(attention.layer_idx, draft_cache)
    others.pop("cache", None)  # transformers' own, which is never used
    inputs = attention, hidden_states[0], position_embeddings, attn_metadata, cache
    output, selection = family.attend(*inputs, **others)
    return (output[None], None, selection)[: 3 if family.hands_on else 2]
