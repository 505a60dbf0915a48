"""A whole causal language model that drafts for a larger one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forerun.host import DecoderLayer
from forerun.kernels.verify import DraftVocab


class DraftModel(nn.Module):
    """The `draft_model` of `DraftTargetWorker`. It keeps within its own vocabulary and positions.

    Args:
        model: Takes `forward`'s arguments, and returns logits over its own vocabulary. It may have
            a method `quantise`, which trades precision for speed.
        num_caches: How many of the drafter's KV caches it fills.
        vocab_size, target_vocab_size: The widths of the two heads, which padding may set apart.

    Attributes:
        subset: Set if the target's head is the wider.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        num_caches: int,
        max_positions: int,
        vocab_size: int,
        target_vocab_size: int,
        device: torch.device | str,
    ) -> None:
        super().__init__()
        self.model, self.num_caches, self.max_positions = model, num_caches, max_positions
        self._vocab_size, self.subset = min(vocab_size, target_vocab_size), None
        if vocab_size < target_vocab_size:
            self.subset = DraftVocab(torch.arange(vocab_size, device=device), target_vocab_size)

    def forward(
        self, tokens: Tensor, positions: Tensor, attn_metadata: Any, logit_rows: Tensor
    ) -> Tensor:
        """Runs the rows of `attn_metadata.layout`.

        Args:
            tokens, positions: [T].
            logit_rows: [R], possibly none.

        Returns:
            [R, the narrower vocabulary].
        """
        inputs = tokens.clamp(0, self._vocab_size - 1), positions.clamp(max=self.max_positions - 1)
        return self.model(*inputs, attn_metadata, logit_rows)[:, : self._vocab_size]

    def quantise(self) -> None:
        """Lets the host's model lower its precision, if it has a faster one."""
        quantise: Any = getattr(self.model, "quantise", None)
        if quantise is not None:
            quantise()


class LayeredModel(nn.Module):
    """A `DraftModel`'s `model` on a host's layers. Layer i fills the drafter's cache i."""

    def __init__(
        self, embedding: nn.Module, layers: Sequence[DecoderLayer], norm: nn.Module, head: nn.Module
    ) -> None:
        super().__init__()
        # Under transformers' names.
        parts: Any = {"embed_tokens": embedding, "layers": nn.ModuleList(layers), "norm": norm}  # type: ignore[arg-type]
        self.model: Any = nn.ModuleDict(parts)
        self.lm_head = head

    def forward(
        self, tokens: Tensor, positions: Tensor, attn_metadata: Any, logit_rows: Tensor
    ) -> Tensor:
        hidden = self.model.embed_tokens(tokens)
        for cache, layer in enumerate(self.model.layers):
            hidden = layer(hidden, positions, attn_metadata, cache)
        return self.lm_head(self.model.norm(hidden[logit_rows]))
