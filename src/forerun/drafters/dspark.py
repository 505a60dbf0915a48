"""DSpark: one parallel pass over a block, then a light sequential head and a confidence head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.drafters.markov import MarkovHead
from forerun.drafters.vocabulary import Vocabulary
from forerun.host import BlockLayer, FeatureLayer


@dataclass(frozen=True)
class BlockShape:
    """The input block: the newest token, or anchor, and then mask tokens.

    Attributes:
        anchor_predicts: Whether each row predicts the next position, as in DSpark. Otherwise the
            masks predict their own, as in DFlash, and a block gives one draft fewer.
    """

    size: int
    mask_token_id: int
    anchor_predicts: bool = True

    @property
    def num_drafts(self) -> int:
        return self.size if self.anchor_predicts else self.size - 1


class MarkovStep(NamedTuple):
    """What the sequential heads make of one position, for any leading shape.

    Attributes:
        features: [..., rank], the input of the Markov bias. None at rank 0.
        confidence: [...] float32, the uncalibrated logit of acceptance. None without that head.
        state: [..., rank], for the next position.
    """

    features: Tensor | None
    confidence: Tensor | None
    state: Tensor


class ContextShortcut(nn.Module):
    """Gives each row of a block the newest context vector, and tells the rows apart.

    Published checkpoints learn both through attention, which takes far more training.
    """

    def __init__(self, block_size: int, hidden_size: int, eps: float | None = None) -> None:
        super().__init__()
        self._eps = eps
        self.rows = nn.Parameter(torch.zeros(block_size, hidden_size))
        self.token_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.context_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, embedded: Tensor, context: Tensor) -> Tensor:
        """Maps `embedded` [B, block size, hidden size], given `context` [B, hidden size]."""
        tokens = self.token_proj(F.rms_norm(embedded, embedded.shape[-1:], eps=self._eps))
        return tokens + self.context_proj(context)[:, None] + self.rows


class DSparkDrafter(nn.Module):
    """The `draft_model` of `DSparkWorker`. Its tensors have DeepSpec's names.

    Args:
        feature_layers: The target's states that form the context, in order.
        markov_head: None gives DFlash.
        confidence_inputs: The width that the confidence head reads: `hidden_size`, that plus the
            Markov rank, or 0 for no such head.
    """

    def __init__(
        self,
        layers: Sequence[BlockLayer],
        vocabulary: Vocabulary,
        block: BlockShape,
        *,
        hidden_size: int,
        feature_layers: Sequence[FeatureLayer],
        max_positions: int,
        markov_head: MarkovHead | None = None,
        confidence_inputs: int = 0,
        shortcut: ContextShortcut | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)  # type: ignore[arg-type]
        self.vocabulary, self.block = vocabulary, block
        self.feature_layers, self.max_positions = tuple(feature_layers), max_positions
        self.fc = nn.Linear(len(feature_layers) * hidden_size, hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden_size, eps=eps)
        self.norm = nn.RMSNorm(hidden_size, eps=eps)
        self.markov_head, self.shortcut = markov_head, shortcut
        self.confidence_head = (
            nn.ModuleDict({"proj": nn.Linear(confidence_inputs, 1)}) if confidence_inputs else None
        )
        self._confidence_reads_token = confidence_inputs > hidden_size
        self.calibrate([1.0] * block.num_drafts)

    def calibrate(self, temperatures: Sequence[float], offsets: Sequence[float] = ()) -> None:
        """Sets what each position's confidence logit is divided by, and what is then added."""
        size = self.block.num_drafts
        if len(temperatures) != size or min(temperatures) <= 0 or len(offsets) not in (0, size):
            raise ValueError(f"calibration needs {size} positive temperatures, and as many offsets")
        self._calibration = list(zip(temperatures, offsets or [0.0] * size, strict=True))

    def confidence(self, step: MarkovStep, position: int) -> Tensor | None:
        """The calibrated chance that a position is accepted, if those before it are."""
        temperature, offset = self._calibration[position]
        return (
            None if step.confidence is None else (step.confidence / temperature + offset).sigmoid()
        )

    def store_context(self, features: Tensor, positions: Tensor, attn_metadata: Any) -> Tensor:
        """Puts the target's `features` [T, F] in every layer's cache, and returns their context."""
        context = self.hidden_norm(self.fc(features).to(self.hidden_norm.weight.dtype))
        positions = positions.clamp(max=self.max_positions - 1)
        for cache, layer in enumerate(self.layers):
            layer.store_context(context, positions, attn_metadata, cache)
        return context

    def forward(
        self, anchors: Tensor, context: Tensor, positions: Tensor, attn_metadata: Any
    ) -> Tensor:
        """Runs a block for each of `anchors` [B] at `positions` [B * block size].

        Args:
            context: [B, hidden size], that of the position before each anchor.

        Returns:
            [B, drafts, hidden size], the state that predicts each draft.
        """
        block = self.block
        tokens = F.pad(anchors[:, None], (0, block.size - 1), value=block.mask_token_id)
        hidden = self.vocabulary.embed(tokens)
        hidden = (self.shortcut(hidden, context) if self.shortcut else hidden).flatten(0, 1)
        positions = positions.clamp(max=self.max_positions - 1)
        for cache, layer in enumerate(self.layers):
            hidden = layer(hidden, positions, attn_metadata, cache)
        return self.norm(hidden).unflatten(0, (-1, block.size))[:, -block.num_drafts :]

    def first_state(self, hidden: Tensor) -> Tensor:
        """The sequential state at the start of a block, for `hidden` [..., hidden size]."""
        return hidden.new_zeros(
            *hidden.shape[:-1], self.markov_head.rank if self.markov_head else 0
        )

    def follow(self, previous: Tensor, hidden: Tensor, state: Tensor) -> MarkovStep:
        """Runs the sequential heads on one position, given the token [...] drafted before it."""
        features, confidence, confidence_input = None, None, hidden
        if self.markov_head is not None:
            embedded = self.markov_head.markov_w1(previous)
            features, state = self.markov_head(embedded, hidden, state)
            if self._confidence_reads_token:
                confidence_input = torch.cat([hidden, embedded], dim=-1)
        if self.confidence_head is not None:
            confidence = self.confidence_head["proj"](confidence_input)[..., 0].float()
        return MarkovStep(features, confidence, state)

    def unbiased(self, block: Tensor) -> Tensor:
        """What the Markov bias is added to, for all positions of `block` at once."""
        if self.markov_head is not None and self.markov_head.biases_hidden:
            return block
        return self.vocabulary.head(block)

    def logits(self, unbiased: Tensor, step: MarkovStep) -> Tensor:
        """One position's [..., draft vocabulary]. `unbiased` broadcasts against `step`."""
        markov, features = self.markov_head, step.features
        unbiased = unbiased.expand(*step.state.shape[:-1], -1)
        if markov is None or features is None:
            return unbiased
        if markov.biases_hidden:
            return self.vocabulary.head(unbiased + markov.markov_w2(features))
        # The sum is the product's epilogue, so the bias never exists as a row of its own.
        rows = unbiased.flatten(0, -2).to(features.dtype)
        return rows.addmm(features.flatten(0, -2), markov.markov_w2.weight.T).view(unbiased.shape)
