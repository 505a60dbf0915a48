"""Gemma 4's assistant: a few narrow layers that query the target's cache, and have none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forerun.drafters.vocabulary import Vocabulary
from forerun.host import DecoderLayer


class ClusteredHead(nn.Module):
    """Scores only the tokens of the `top_k` best clusters, and rules the rest out.

    Attributes:
        token_ordering: [V], the tokens of each cluster in turn.
    """

    token_ordering: Tensor

    def __init__(self, width: int, vocab_size: int, num_clusters: int, top_k: int) -> None:
        super().__init__()
        self._clusters, self._top_k = num_clusters, top_k
        self.centroids = nn.Linear(width, num_clusters, bias=False)
        self.register_buffer("token_ordering", torch.arange(vocab_size))

    def forward(self, weight: Tensor, hidden: Tensor) -> Tensor:
        """The logits [..., V] of `hidden` [..., width], under the head's `weight` [V, width]."""
        best = self.centroids(hidden).topk(self._top_k, sorted=False).indices
        tokens = self.token_ordering.view(self._clusters, -1)[best].flatten(-2)
        scores = (weight[tokens] @ hidden[..., None])[..., 0]
        logits = scores.new_full((*scores.shape[:-1], len(weight)), -torch.inf)
        return logits.scatter_(-1, tokens, scores)


class AssistantDrafter(nn.Module):
    """The `draft_model` of `Gemma4AssistantWorker`.

    Args:
        target_caches: The target's layer whose cache each of `layers` reads.
    """

    def __init__(
        self,
        layers: Sequence[DecoderLayer],
        target_caches: Sequence[int],
        vocabulary: Vocabulary,
        *,
        hidden_size: int,
        target_hidden_size: int,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)  # type: ignore[arg-type]
        self.target_caches, self.vocabulary = tuple(target_caches), vocabulary
        self.pre_projection = nn.Linear(2 * target_hidden_size, hidden_size, bias=False)
        self.norm = nn.RMSNorm(hidden_size, eps=eps)
        self.post_projection = nn.Linear(hidden_size, target_hidden_size, bias=False)

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attn_metadata: Any
    ) -> tuple[Tensor, Tensor]:
        """One draft step for F nodes of each request, all at its one of `positions` [B].

        Args:
            tokens: [B, F].
            states: [B, F, the target's hidden size]: its final state, or this one's last result.

        Returns:
            The logits [B, F, V], and the states for the next step.
        """
        hidden = self.pre_projection(torch.cat([self.vocabulary.embed(tokens), states], dim=-1))
        for layer, cache in zip(self.layers, self.target_caches, strict=True):
            hidden = layer(hidden, positions, attn_metadata, cache)
        hidden = self.norm(hidden)
        return self.vocabulary.head(hidden), self.post_projection(hidden)
