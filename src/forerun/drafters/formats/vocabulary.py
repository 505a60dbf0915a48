"""The embedding, head and token maps that a published drafter may store, or else borrows."""

from collections.abc import Collection
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.drafters.formats.base import StoredDrafter
from forerun.drafters.vocabulary import Vocabulary
from forerun.kernels.verify import DraftVocab

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# Embeddings and heads are padded to a multiple of at most this.
MAX_PADDING = 1024


class StoredVocabulary:
    """Making it checks the fit. The target's vocabulary may be padded further than the drafter's.

    Args:
        draft_vocab_size: The head's rows, if `d2t` makes them a subset.
        required: Which of `EMBEDDING` and `HEAD` the checkpoint must have.
    """

    def __init__(
        self,
        stored: StoredDrafter,
        vocab_size: int,
        draft_vocab_size: int | None,
        width: int,
        required: Collection[str] = (),
    ) -> None:
        self._target = target = stored.target
        if not 0 <= target.vocab_size - vocab_size <= MAX_PADDING:
            raise ValueError(
                f"{stored.source} is for a target whose vocabulary is {vocab_size}, not "
                f"{target.vocab_size}"
            )
        self.size, self.draft_size = vocab_size, draft_vocab_size or vocab_size
        shapes = {EMBEDDING: (self.size, width), HEAD: (self.draft_size, width)}
        shapes |= {"d2t": (self.draft_size,), "t2d": (self.size,)}  # type: ignore[dict-item]
        required = {*required, "d2t"} if self.draft_size < self.size else required
        if width != target.config.hidden_size:
            required = {*required, EMBEDDING, HEAD}
        self._shapes = {n: s for n, s in shapes.items() if n in stored.names or n in required}
        self._tensors: dict[str, Tensor] = {}

    def slots(self) -> dict[str, Tensor]:
        """What the checkpoint is to fill before `build`, by stored name."""
        target = self._target
        for name, shape in self._shapes.items():
            dtype = target.dtype if name in (EMBEDDING, HEAD) else torch.long
            self._tensors[name] = torch.empty(shape, dtype=dtype, device=target.device)
        return self._tensors

    def build(self, raw_embedding: bool = True) -> Vocabulary:
        """The checkpoint's embedding and head, or the target's where it has none or only a copy.

        Args:
            raw_embedding: Take the target's rows without what its module does to them, such as
                Gemma's scale. A stored embedding's rows are always taken as they are.
        """
        target, stored, self._tensors = self._target, self._tensors, {}
        rows = target.embedding.weight
        if EMBEDDING in stored and not torch.equal(stored[EMBEDDING], rows[: self.size]):
            rows = F.pad(stored[EMBEDDING], (0, 0, 0, target.vocab_size - self.size))
        is_raw = raw_embedding or EMBEDDING in stored
        embed = partial(F.embedding, weight=rows) if is_raw else target.embedding

        token_ids = torch.arange(self.draft_size, device=target.device) + stored.get("d2t", 0)
        subset = DraftVocab(token_ids, target.vocab_size)
        is_prefix = token_ids[-1] == self.draft_size - 1
        theirs = slice(self.draft_size) if is_prefix else token_ids
        if HEAD in stored and not torch.equal(stored[HEAD], target.head.weight[theirs]):
            head = target.linear(stored[HEAD])
        elif self.draft_size < self.size:
            head = target.head_rows(token_ids)
        else:
            head = target.head if self.size == target.vocab_size else self._unpadded_head
        return Vocabulary(embed, head, subset if self.draft_size < target.vocab_size else None)

    def _unpadded_head(self, hidden: Tensor) -> Tensor:
        """A copy of nearly all the target's rows would save nothing."""
        return self._target.head(hidden)[..., : self.size].contiguous()
