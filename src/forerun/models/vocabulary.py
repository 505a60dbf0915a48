"""A drafter's embedding and head, borrowed from the target."""

from typing import Any

from torch import Tensor, nn

from forerun.drafters import Vocabulary
from forerun.kernels.verify import DraftVocab
from forerun.models.causal_lm import CausalLM
from forerun.models.packing import linear_of


class HeadRows(nn.Module):
    """A copy of some rows of the target's head."""

    def __init__(self, head: Any, token_ids: Tensor) -> None:
        super().__init__()
        self._originals = [each for each in (head.weight, head.bias) if each is not None]
        self._token_ids = token_ids
        self.linear = linear_of(*(original[token_ids] for original in self._originals))
        self.weight = self.linear.weight

    def refresh(self) -> None:
        for rows, original in zip(self.linear.parameters(), self._originals, strict=True):
            rows.copy_(original[self._token_ids])

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden)


def target_vocabulary(target: CausalLM, token_ids: Tensor | None = None) -> Vocabulary:
    """The target's own embedding and head, or the head's rows for some ascending `token_ids`."""
    embed, head = target.model.get_input_embeddings(), target.head
    if token_ids is None:
        return Vocabulary(embed, head)
    subset = DraftVocab(token_ids.to(target.device), target.vocab_size)
    ids = subset.target_ids
    if len(ids) < target.vocab_size:
        head = HeadRows(head, ids)
    return Vocabulary(embed, head, subset)
