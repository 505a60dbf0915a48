"""Multi-token prediction: a row pairs a hidden state with the next token, and predicts one more."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forerun.drafters.vocabulary import Vocabulary
from forerun.host import DecoderLayer, FeatureLayer


class LayerStack(nn.ModuleList):
    """A `DecoderLayer` made of several, of which one attends."""

    @classmethod
    def of(cls, layers: Collection[Any]) -> DecoderLayer:
        return cls(layers) if len(layers) > 1 else next(iter(layers))

    def forward(self, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int) -> Tensor:
        for layer in self:
            hidden = layer(hidden, positions, attn_metadata, cache)
        return hidden


class MTPModule(nn.Module):
    """One MTP layer: join the token and the state, run a decoder layer, normalise.

    Args:
        make_norm: Makes a norm over `hidden_size`. By default, RMSNorm.
        hidden_first: Whether the state precedes the embedding in the projection's input.
    """

    def __init__(
        self,
        block: DecoderLayer,
        hidden_size: int,
        make_norm: Callable[[], nn.Module] | None = None,
        hidden_first: bool = False,
    ) -> None:
        super().__init__()
        make_norm = make_norm or (lambda: nn.RMSNorm(hidden_size, eps=1e-6))
        self.enorm, self.hnorm, self.norm = make_norm(), make_norm(), make_norm()
        self.eh_proj = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.block = block
        self.hidden_first = hidden_first

    def forward(
        self, embedded: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int
    ) -> Tensor:
        """`embedded`, `hidden` and the result are [T, hidden size]."""
        return self.norm(self.block(self._join(embedded, hidden), positions, attn_metadata, cache))

    def store(
        self, embedded: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int
    ) -> None:
        """Fills the cache as `forward` does, with as little of the rest as the layer allows."""
        store = getattr(self.block, "store", self.block)
        store(self._join(embedded, hidden), positions, attn_metadata, cache)

    def _join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        parts = [self.enorm(embedded), self.hnorm(hidden)]
        joined = self.eh_proj(torch.cat(parts[::-1] if self.hidden_first else parts, dim=-1))
        # Under autocast, the residual stream keeps the input's precision.
        return joined.to(hidden.dtype)


class MTPDrafter(nn.Module):
    """The `draft_model` of the Eagle, vanilla and dynamic-tree workers.

    Args:
        max_positions: The positions that the layers can take. Later rows reuse the last one,
            which only costs acceptance.

    Attributes:
        chains_states: Whether the vanilla worker gives a module the state of the one before, or
            the target's.
    """

    feature_layers: tuple[FeatureLayer, ...] = ("final",)
    chains_states = True

    def __init__(
        self, layers: Sequence[MTPModule], vocabulary: Vocabulary, max_positions: int
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.num_nextn_predict_layers = len(layers)
        self.vocabulary = vocabulary
        self.max_positions = max_positions

    def forward(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any, module: int = 0
    ) -> Tensor:
        """Runs one module over the rows of `attn_metadata.layout`, and returns their new states.

        Args:
            tokens: [T], the token that follows each row's state.
            hidden: [T, hidden size], the target's `feature_layers`, or a module's result.
            module: It has a cache of its own. Modules past the last layer reuse the weights.
        """
        layer = self.layers[module % len(self.layers)]
        return layer(*self._inputs(tokens, hidden, positions), attn_metadata, module)

    def store(
        self, tokens: Tensor, hidden: Tensor, positions: Tensor, attn_metadata: Any, module: int = 0
    ) -> None:
        """`forward`, for when only the module's cache is wanted."""
        layer: Any = self.layers[module % len(self.layers)]
        layer.store(*self._inputs(tokens, hidden, positions), attn_metadata, module)

    def _inputs(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        embedded = self.vocabulary.embed(tokens).to(hidden.dtype)
        return embedded, hidden, positions.clamp(max=self.max_positions - 1)
