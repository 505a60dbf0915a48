"""DSpark: one parallel pass over a block, then a light sequential head and a confidence head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.drafters.convolution import BlockConvolution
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
    """What the Markov head makes of one position, each [..., rank]. All are None without one.

    Attributes:
        features: The input of the Markov bias.
        embedded: The token before.
        state: For the next position, if the head is recurrent.
    """

    features: Tensor | None = None
    embedded: Tensor | None = None
    state: Tensor | None = None


class Unbiased(NamedTuple):
    """Positions of a block, before the tokens ahead of them are known.

    Attributes:
        hidden: [..., hidden size].
        scores: What the Markov bias is added to: logits, or `hidden` if the head biases that.
        columns: [..., shortlist], the columns that `scores` holds, if the rest are ruled out.
    """

    hidden: Tensor
    scores: Tensor
    columns: Tensor | None = None

    def at(self, position: int) -> "Unbiased":
        """One of the positions, which lie along dimension 1."""
        return Unbiased(*(part[:, position] for part in self if part is not None))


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
        shortlist: Draft only among this many of a position's best tokens before the Markov bias.
        confidence_inputs: The width that the confidence head reads: `hidden_size`, that plus the
            Markov rank, or 0 for no such head.
        convolutions: DFlash 2's: for each layer, that of its attention and that of its MLP.
        has_mask_embedding: Whether the masks have an embedding of their own, and not a token's.
    """

    _calibration: Tensor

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
        shortlist: int | None = None,
        confidence_inputs: int = 0,
        convolutions: Sequence[Sequence[BlockConvolution]] = (),
        has_mask_embedding: bool = False,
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
        self.markov_head, self.shortlist, self.shortcut = markov_head, shortlist, shortcut
        self.convolutions: Any = nn.ModuleList(map(nn.ModuleList, convolutions))
        self.mask_embedding = nn.Parameter(torch.zeros(hidden_size)) if has_mask_embedding else None
        self.confidence_head: Any = (
            nn.ModuleDict({"proj": nn.Linear(confidence_inputs, 1)}) if confidence_inputs else None
        )
        self._confidence_reads_token = confidence_inputs > hidden_size
        self.register_buffer("_calibration", torch.empty(2, block.num_drafts), persistent=False)
        self.calibrate([1.0] * block.num_drafts)

    def calibrate(self, temperatures: Sequence[float], offsets: Sequence[float] = ()) -> None:
        """Sets what each position's confidence logit is divided by, and what is then added."""
        size = self.block.num_drafts
        if len(temperatures) != size or min(temperatures) <= 0 or len(offsets) not in (0, size):
            raise ValueError(f"calibration needs {size} positive temperatures, and as many offsets")
        self._calibration.copy_(torch.tensor([temperatures, offsets or [0.0] * size]))

    def store_context(self, features: Tensor, positions: Tensor, attn_metadata: Any) -> Tensor:
        """Puts the target's `features` [T, F] in every layer's cache, and returns their context."""
        context = self.hidden_norm(self.fc(features).to(self.hidden_norm.weight.dtype))
        positions = positions.clamp(max=self.max_positions - 1)
        for cache, layer in enumerate(self.layers):
            layer.store_context(context, positions, attn_metadata, cache)
        return context

    def forward(
        self, anchors: Tensor, context: Tensor | None, positions: Tensor, attn_metadata: Any
    ) -> Tensor:
        """Runs a block for each of `anchors` [B] at `positions` [B * block size].

        Args:
            context: [B, hidden size], that of the position before each anchor, for a `shortcut`.

        Returns:
            [B, block size, hidden size], the state of each row.
        """
        block = self.block
        tokens = F.pad(anchors[:, None], (0, block.size - 1), value=block.mask_token_id)
        hidden = self.vocabulary.embed(tokens)
        if self.mask_embedding is not None:
            hidden[:, 1:] = self.mask_embedding
        hidden = (self.shortcut(hidden, context) if self.shortcut else hidden).flatten(0, 1)
        positions = positions.clamp(max=self.max_positions - 1)
        for cache, layer in enumerate(self.layers):
            arguments = hidden, positions, attn_metadata, cache
            if self.convolutions:
                filters = [partial(each, block.size) for each in self.convolutions[cache]]
                hidden = layer(*arguments, filters=filters)
            else:
                hidden = layer(*arguments)
        return self.norm(hidden).unflatten(0, (-1, block.size))

    def begin(
        self, anchors: Tensor, block: Tensor, draft_len: int
    ) -> tuple[Unbiased, Tensor | None]:
        """The rows of `block` [B, block size, ..., hidden size] that draft, and the state so far.

        Args:
            anchors: [B, ...].
        """
        state, markov = self.first_state(block[:, 0]), self.markov_head
        if not self.block.anchor_predicts:
            if state is not None:
                # In training, the recurrence runs over this row too, though it predicts nothing.
                state = self.condition(anchors, block[:, 0], state).state
            block = block[:, 1:]
        block = block[:, :draft_len]
        if markov is not None and markov.biases_hidden:
            return Unbiased(block, block), state
        logits = self.vocabulary.head(block)
        if markov is None or self.shortlist is None:
            return Unbiased(block, logits), state
        return Unbiased(block, *logits.topk(self.shortlist, sorted=False)), state

    def first_state(self, hidden: Tensor) -> Tensor | None:
        """A recurrent head's state at the start of a block, for `hidden` [..., hidden size]."""
        if self.markov_head is None or self.markov_head.kind != "rnn":
            return None
        return hidden.new_zeros(*hidden.shape[:-1], self.markov_head.rank)

    def condition(self, previous: Tensor, hidden: Tensor, state: Tensor | None) -> MarkovStep:
        """Runs the Markov head on one position, given the token [...] drafted before it."""
        if self.markov_head is None:
            return MarkovStep()
        embedded = self.markov_head.markov_w1(previous)
        features, state = self.markov_head(embedded, hidden, state)
        return MarkovStep(features, embedded, state)

    def confidence_logits(self, rows: Tensor, steps: Sequence[MarkovStep]) -> Tensor:
        """[..., K] float32, uncalibrated, for `rows` [..., K, hidden size] and their K steps."""
        if self._confidence_reads_token:
            embedded = torch.stack([step.embedded for step in steps], dim=-2)  # type: ignore[misc]
            rows = torch.cat([rows, embedded], dim=-1)
        return self.confidence_head["proj"](rows)[..., 0].float()

    def confidences(self, rows: Tensor, steps: Sequence[MarkovStep]) -> Tensor:
        """The calibrated chance that each position is accepted, if those before it are."""
        temperatures, offsets = self._calibration[:, : len(steps)]
        return offsets.addcdiv(self.confidence_logits(rows, steps), temperatures).sigmoid()

    def logits(self, unbiased: Unbiased, step: MarkovStep) -> Tensor:
        """One position's [..., draft vocabulary]. Its scores broadcast against its `hidden`."""
        markov, features, columns = self.markov_head, step.features, unbiased.columns
        scores = unbiased.scores.expand(*unbiased.hidden.shape[:-1], -1)
        if markov is None or features is None:
            return scores
        if markov.biases_hidden:
            return self.vocabulary.head(scores + markov.markov_w2(features))
        table, scores = markov.markov_w2.weight, scores.to(features.dtype)
        if columns is not None:
            scores = scores + torch.einsum("...r,...kr->...k", features, table[columns])
            logits = scores.new_full((*scores.shape[:-1], len(table)), -torch.inf)
            return logits.scatter_(-1, columns.expand_as(scores), scores)
        # The sum is the product's epilogue, so the bias never exists as a row of its own.
        return scores.flatten(0, -2).addmm(features.flatten(0, -2), table.T).view(scores.shape)
