"""EAGLE-3: a row pairs several layers' states with the next token, and predicts one more."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forerun.drafters.vocabulary import Vocabulary
from forerun.host import FeatureLayer


@dataclass(frozen=True)
class Eagle3Wiring:
    """The choices in which EAGLE-3 checkpoints differ, under the names that their configs use.

    Attributes:
        feature_layers: The target's states that are joined, in this order.
        use_aux_hidden_state: False leaves out `fc`, for a single feature of the drafter's width.
        norm_before_fc: One norm over the joined features.
        fc_norm: A norm over each.
        norm_before_residual: The first layer adds to its normalised input, not to the raw one.
        norm_output: The next draft step takes the output after the last norm, not before it.
        mask_token_id: Set for P-EAGLE, which drafts all its tokens in one pass over mask rows.
    """

    feature_layers: tuple[FeatureLayer, ...]
    use_aux_hidden_state: bool = True
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    logit_scale: float = 1.0
    mask_token_id: int | None = None


class Eagle3Drafter(nn.Module):
    """The `draft_model` of the EAGLE-3 and P-EAGLE workers.

    Args:
        layers: Each has its own cache. The first is made with an `attention_input_size`.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        vocabulary: Vocabulary,
        wiring: Eagle3Wiring,
        *,
        hidden_size: int,
        target_hidden_size: int,
        target_layers: int,
        max_positions: int,
        eps: float,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.vocabulary, self.wiring, self.max_positions = vocabulary, wiring, max_positions
        self.target_layers = target_layers
        count = len(wiring.feature_layers)
        joined = count * target_hidden_size
        self.input_norm = nn.RMSNorm(joined, eps) if wiring.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            nn.RMSNorm(target_hidden_size, eps) for _ in range(count * wiring.fc_norm)
        )
        has_fc = wiring.use_aux_hidden_state
        self.fc = nn.Linear(joined, hidden_size, bias=False) if has_fc else nn.Identity()
        self.embedding_norm, self.hidden_norm, self.norm = (
            nn.RMSNorm(hidden_size, eps) for _ in range(3)
        )
        self.is_parallel = wiring.mask_token_id is not None
        if self.is_parallel:
            self.mask_hidden = nn.Parameter(torch.empty(1, 1, joined))

    def normalise(self, features: Tensor) -> Tensor:
        """What `fc` reads of the target's joined states [..., features]."""
        features = self.input_norm(features)
        if not self.fc_norm:
            return features
        parts = zip(self.fc_norm, features.chunk(len(self.fc_norm), dim=-1), strict=True)
        return torch.cat([norm(part) for norm, part in parts], dim=-1)

    def project(self, features: Tensor) -> Tensor:
        """The target's joined states [..., features] as the drafter's own [..., hidden size]."""
        # Under autocast, the residual stream keeps the input's precision.
        return self.fc(self.normalise(features)).to(features.dtype)

    def masked(self, tokens: Tensor, features: Tensor, is_mask: Tensor) -> tuple[Tensor, Tensor]:
        """P-EAGLE's inputs to `forward`, with the mask in place of the rows `is_mask` [T]."""
        assert self.wiring.mask_token_id is not None
        features = torch.where(is_mask[:, None], self.mask_hidden[0], features)
        return tokens.masked_fill(is_mask, self.wiring.mask_token_id), self.project(features)

    def forward(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any
    ) -> Tensor:
        """Runs the rows of `attn_metadata.layout`, and returns their states for the next step.

        Args:
            tokens: [T], the token that follows each row's state.
            hidden: [T, hidden size], from `project` or from the last draft step.
        """
        hidden = self._run(list(self.layers), tokens, hidden, positions, attn_metadata)
        return self.norm(hidden) if self.wiring.norm_output else hidden

    def store(self, tokens: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any) -> None:
        """`forward`, for when only the caches are wanted."""
        *earlier, last = self.layers
        self._run(
            [*earlier, getattr(last, "store", last)], tokens, hidden, positions, attn_metadata
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., draft vocabulary], from the states that `forward` returns."""
        logits = self.vocabulary.head(hidden if self.wiring.norm_output else self.norm(hidden))
        return logits if self.wiring.logit_scale == 1 else logits * self.wiring.logit_scale

    def _run(
        self, layers: list[Any], tokens: Tensor, hidden: Tensor, positions: Tensor, attn: Any
    ) -> Tensor:
        # Rows past the last position reuse it, which only costs acceptance.
        positions = positions.clamp(max=self.max_positions - 1)
        embedded = self.embedding_norm(self.vocabulary.embed(tokens).to(hidden.dtype))
        normed = self.hidden_norm(hidden)
        residual = normed if self.wiring.norm_before_residual else hidden
        hidden = torch.cat([residual, embedded, normed], dim=-1)
        for cache, layer in enumerate(layers):
            hidden = layer(hidden, positions, attn, cache)
        return hidden
