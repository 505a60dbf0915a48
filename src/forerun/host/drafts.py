"""The one representation of drafts: a tree, of which a chain is the narrowest."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Drafts:
    """Up to N drafts for each of B requests.

    Parents precede their children and survival never rises along a row, so the best tree of any
    smaller size is a prefix.

    Attributes:
        tokens: [B, N] target token ids, padded with -1.
        parents: [B, N], the row that each draft follows: 0 is the root, and draft j has row j + 1.
        survival: [B, N] float32, the estimated chance that a draft is accepted. If the drafts were
            sampled, it must not depend on the draft's own token or on a later one.
        logits: [B, N, draft vocabulary], raw, if the drafts were drawn from them.
    """

    tokens: Tensor
    parents: Tensor
    survival: Tensor
    logits: Tensor | None = None

    @classmethod
    def chain(
        cls, tokens: Tensor, confidence: Tensor | None = None, logits: Tensor | None = None
    ) -> "Drafts":
        """Drafts that each follow the one before.

        Args:
            tokens: [B, N], padded with -1.
            confidence: [B, N], the chance of each if those before it are accepted. Without it,
                the draft scheduler goes by running acceptance alone.
        """
        batch, size = tokens.shape
        parents = torch.arange(size, device=tokens.device).expand(batch, size)
        chances = torch.where(tokens >= 0, 0.5 if confidence is None else confidence, 0.0)
        return cls(tokens, parents, chances.cumprod(1), logits)

    @classmethod
    def none(cls, batch: int, device: torch.device) -> "Drafts":
        nothing = torch.empty((batch, 0), dtype=torch.long, device=device)
        return cls(nothing, nothing, nothing.float())

    @property
    def counts(self) -> Tensor:
        """[B], each request's number of drafts."""
        return (self.tokens >= 0).sum(1)
