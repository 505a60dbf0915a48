"""A transformers model that runs on a drafter's caches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from forerun.drafters import DraftModel
from forerun.kernels.attention import AttentionKind
from forerun.models.attention import Attention, CacheKey
from forerun.models.causal_lm import CausalLM
from forerun.models.fusion import quantise


class _DraftCaches(NamedTuple):
    """An `Attention` that gives each of a model's layers one of the drafter's caches."""

    attention: Attention
    keys: Mapping[int, CacheKey]

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        return self.attention.attend(self.keys[cache.number], queries, keys, values, kind)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> object:
        return self.attention.store(self.keys[cache.number], keys, values)


class _Drafting(nn.Module):
    """A `DraftModel`'s `model`."""

    def __init__(self, small: CausalLM) -> None:
        super().__init__()
        self.wrapped: Any = small.model
        fused = [getattr(layer, "fused", None) for layer in getattr(small.decoder, "layers", [])]
        self._fused = [layer.forward for layer in fused] if all(fused) else []  # type: ignore[union-attr]
        self._keys = {layer: CacheKey(True, i) for i, layer in enumerate(small.cache_shapes)}

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: Attention, logit_rows: Tensor
    ) -> Tensor:
        if self._fused:
            # In these families, the model's own `forward` adds nothing but its overhead.
            decoder = self.wrapped.model
            hidden = decoder.embed_tokens(tokens)[None]
            rotation = decoder.rotary_emb(hidden, positions[None])
            for cache, layer in enumerate(self._fused):
                hidden = layer(
                    hidden, position_embeddings=rotation, attn_metadata=attention, draft_cache=cache
                )
            return self.wrapped.lm_head(decoder.norm(hidden[0, logit_rows]))
        return self.wrapped(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=logit_rows,
            attn_metadata=_DraftCaches(attention, self._keys),
        ).logits[0]

    def quantise(self) -> None:
        quantise([*self.modules()])


def as_draft_model(small: CausalLM, target: CausalLM, name: str) -> DraftModel:
    if small.is_recurrent:
        raise ValueError(
            f"{name} can't be a draft model: it has recurrent layers, whose state can't be rolled "
            "back when a draft is rejected"
        )
    return DraftModel(
        _Drafting(small),
        num_caches=len(small.cache_shapes),
        max_positions=small.max_positions,
        vocab_size=small.vocab_size,
        target_vocab_size=target.vocab_size,
        device=target.device,
    )
