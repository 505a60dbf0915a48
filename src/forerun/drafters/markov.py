"""DSpark's sequential part: a low-rank bias on each position's logits, from the token before."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

MarkovKind = Literal["vanilla", "gated", "rnn", "selector"]


class MarkovHead(nn.Module):
    """Conditions a position on the token that was drafted before it.

    DFlash 2's candidate selector is the kind "selector": its gate is linear in the hidden state.

    Attributes:
        markov_w1: Target token ids to [..., rank].
        markov_w2: [..., rank] to a bias over the draft vocabulary. With no `draft_vocab_size`, to
            a bias on the hidden state instead, which the output head turns into one.
    """

    def __init__(
        self,
        kind: MarkovKind,
        rank: int,
        hidden_size: int,
        vocab_size: int,
        draft_vocab_size: int | None,
    ) -> None:
        super().__init__()
        self.kind, self.rank, self.biases_hidden = kind, rank, draft_vocab_size is None
        self.markov_w1: nn.Module = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size or hidden_size, bias=False)
        if kind == "gated":
            self.gate_proj = nn.Linear(hidden_size + rank, rank)
        elif kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + hidden_size, 3 * rank)
        elif kind == "selector":
            self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def forward(self, previous: Tensor, hidden: Tensor, state: Any) -> tuple[Tensor, Any]:
        """One position.

        Args:
            previous: [..., rank], `markov_w1` of the token before.
            hidden: [..., hidden size], the block's state for this position.
            state: [..., rank], zero at the start of a block. Only "rnn" has one.

        Returns:
            The input of `markov_w2`, and the next state.
        """
        if self.kind == "vanilla":
            return previous, state
        if self.kind == "selector":
            return self.hidden_projection(hidden) * previous, state
        if self.kind == "gated":
            return self.gate_proj(torch.cat([hidden, previous], -1)).sigmoid() * previous, state
        gate, update, output = self.joint_proj(torch.cat([state, previous, hidden], -1)).chunk(
            3, -1
        )
        return output.tanh(), torch.lerp(update.tanh(), state.to(update.dtype), gate.sigmoid())
