"""DeepSeek-V4's drafters, whose residual is several streams, side by side in each row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.drafters.dspark import BlockShape, DSparkDrafter
from forerun.drafters.markov import MarkovHead
from forerun.drafters.mtp import MTPDrafter
from forerun.drafters.vocabulary import Vocabulary
from forerun.host import BlockLayer, DecoderLayer


class StreamMerge(nn.Module):
    """[..., streams * hidden size] to [..., hidden size]: a sum under gates that they set."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._norm_eps, self._gate_eps = config.rms_norm_eps, config.hc_eps
        # As buffers, they stay float32 when the drafter is cast.
        self.fn = nn.Buffer(
            torch.zeros(config.hc_mult, config.hc_mult * config.hidden_size).float()
        )
        self.base = nn.Buffer(torch.zeros(config.hc_mult).float())
        self.scale = nn.Buffer(torch.ones(1).float())

    def forward(self, streams: Tensor) -> Tensor:
        scores = F.rms_norm(streams.float(), streams.shape[-1:], eps=self._norm_eps) @ self.fn.T
        gates = (scores * self.scale + self.base).sigmoid() + self._gate_eps
        merged = (gates[..., None] * streams.unflatten(-1, (len(self.base), -1))).sum(-2)
        return merged.to(streams.dtype)


class StreamMTPModule(nn.Module):
    """Adds the token to each stream, and runs a layer. The streams go on unnormalised."""

    def __init__(self, block: DecoderLayer, config: Any) -> None:
        super().__init__()
        width, self.block = config.hidden_size, block
        self.enorm, self.hnorm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(
        self, embedded: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int
    ) -> Tensor:
        """`embedded` is [T, hidden size]; `hidden` and the result, [T, streams * hidden size]."""
        streams = self.h_proj(self.hnorm(hidden.unflatten(1, (-1, embedded.shape[1]))))
        streams = streams + self.e_proj(self.enorm(embedded))[:, None]
        return self.block(streams.flatten(1), positions, attn_metadata, cache)

    store = forward


class StreamMTPDrafter(MTPDrafter):
    """Reads the streams after the target's last layer, and merges its own only for the head."""

    def __init__(
        self, block: DecoderLayer, vocabulary: Vocabulary, config: Any, max_positions: int
    ) -> None:
        module: Any = StreamMTPModule(block, config)
        merge, norm = StreamMerge(config), nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        merging = replace(vocabulary, head=lambda streams: vocabulary.head(norm(merge(streams))))
        super().__init__([module], merging, max_positions)
        self.merge, self.norm = merge, norm
        self.feature_layers = (config.num_hidden_layers - 1,)


class StreamDSparkDrafter(DSparkDrafter):
    """Its context is one stream: each feature's mean. Its block starts as copies of the embedding.

    The confidence head reads the merged streams as they are, so only the head normalises them.
    """

    def __init__(
        self,
        layers: Sequence[BlockLayer],
        vocabulary: Vocabulary,
        config: Any,
        max_positions: int,
        *,
        block: BlockShape,
        feature_layers: Sequence[int],
        markov_head: MarkovHead,
    ) -> None:
        width, streams = config.hidden_size, config.hc_mult
        head_norm, confidence_inputs = (
            nn.RMSNorm(width, config.rms_norm_eps),
            width + markov_head.rank,
        )
        super().__init__(
            layers,
            Vocabulary(
                lambda tokens: vocabulary.embed(tokens).tile(streams),
                lambda merged: vocabulary.head(head_norm(merged)),
            ),
            block,
            hidden_size=width,
            feature_layers=feature_layers,
            max_positions=max_positions,
            markov_head=markov_head,
            confidence_inputs=confidence_inputs,
            eps=config.rms_norm_eps,
        )
        self.head_norm, self._shape = head_norm, (-1, streams, width)
        self.norm: Any = StreamMerge(config)
        self.confidence_head["proj"].bias = None

    def store_context(self, features: Tensor, positions: Tensor, attn_metadata: Any) -> Tensor:
        means = features.unflatten(1, self._shape).mean(2).flatten(1)
        return super().store_context(means, positions, attn_metadata)
