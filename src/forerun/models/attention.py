"""The hook through which transformers' layers reach a host's attention and cache."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from forerun.kernels.attention import AttentionKind

IMPLEMENTATION = "forerun"

# Keywords that transformers hands down to attention without their changing what it computes.
_BYSTANDERS = {"position_ids", "use_cache", "dropout", "output_attentions", "output_router_logits"}


class CacheKey(NamedTuple):
    """Names one KV cache: a layer of the target, or one of the drafter's."""

    is_draft: bool
    number: int

    @classmethod
    def of(cls, layer: int, draft_cache: int | None) -> "CacheKey":
        """The cache of the target's `layer`, unless the pass names one of the drafter's."""
        return cls(False, layer) if draft_cache is None else cls(True, draft_cache)


class Attention(Protocol):
    """What is passed to a model as `attn_metadata=`."""

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        """Stores the keys and values [T, KV heads, D], and attends the queries [T, heads, D]."""

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> object:
        """Only stores them."""

    def read(self, cache: CacheKey, queries: Tensor, kind: AttentionKind) -> Tensor:
        """Only attends, to what the cache holds already."""


def latent_values(keys: Tensor, size: int) -> Tensor:
    """The first channels of `keys` [T, KV heads, D], as values that need no room of their own."""
    return keys if size == keys.shape[2] else keys[..., :size]


def is_latent(keys: Tensor, values: Tensor) -> bool:
    """Whether the values are `latent_values` of the keys."""
    # Shapes first, as `torch.compile` can't compare addresses.
    may_be_part = values.shape[2] < keys.shape[2] and keys.stride() == values.stride()
    return values is keys or (may_be_part and keys.data_ptr() == values.data_ptr())


def cell_shape(keys: Tensor, values: Tensor) -> tuple[int, int]:
    """What a cache holds of one row: (KV heads, channels)."""
    return keys.shape[1], keys.shape[2] + (0 if is_latent(keys, values) else values.shape[2])


def _attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attn_metadata: Attention | None = None,
    draft_cache: int | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, T, D] tensors, and returns [1, T, heads, Dv], as transformers expects."""
    if attn_metadata is None:
        raise ValueError(f"{type(module).__name__} isn't passed the model's keywords")
    for name, value in {"attention_mask": attention_mask, **others}.items():
        if value is not None and name not in _BYSTANDERS:
            raise ValueError(
                f"{type(module).__name__} uses `{name}`, which Forerun doesn't support"
            )
    kind = AttentionKind(
        scale=queries.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
        causal=getattr(module, "is_causal", True),
        sinks=s_aux,
    )
    layer: Any = module.layer_idx
    cache = CacheKey.of(layer, draft_cache)
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    return attn_metadata.attend(cache, queries, keys, values, kind)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
