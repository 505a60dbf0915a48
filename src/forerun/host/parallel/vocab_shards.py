"""Logits that are split by vocabulary across ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host.parallel.ranks import Ranks
from forerun.host.step import SpecMetadata
from forerun.kernels.verify import DraftVocab, Feature, Method, sample_drafts
from forerun.kernels.verify.noise import BLOCK


class VocabShards:
    """Gives each rank whole blocks of the sampling noise, and joins their logits for a worker.

    Attributes:
        tokens: The slice of the vocabulary whose logits this rank computes.
    """

    def __init__(self, ranks: Ranks, vocab_size: int, device: torch.device | str) -> None:
        self._ranks, self._vocab_size = ranks, vocab_size
        self._width = -(-vocab_size // (ranks.size * BLOCK)) * BLOCK
        if (ranks.size - 1) * self._width >= vocab_size:
            raise ValueError(f"a vocabulary of {vocab_size} is too small for {ranks.size} ranks")
        first = ranks.rank * self._width
        self.tokens = slice(first, min(first + self._width, vocab_size))
        self._subset = DraftVocab(torch.arange(first, self.tokens.stop, device=device), vocab_size)

    def join(self, logits: Tensor, step: SpecMetadata, method: Method) -> Tensor:
        """Rows [R, V] that verify as the whole rows do, from this rank's `logits` [R, shard].

        A draw is a race between blocks and then within one. So unless an option looks at the rest
        of the row, each rank need only send its winning block, and the others can be left out.
        """
        requests = step.requests
        shard = F.pad(logits, (0, self._width - logits.shape[1]), value=-torch.inf)
        if (
            method != "match"
            or requests.sampling.features & ~Feature.SAMPLING
            or step.bitmask is not None
            or requests.needs.thinking_tokens
        ):
            return self._ranks.gather(shard).transpose(0, 1).flatten(1)[:, : self._vocab_size]

        drawn = sample_drafts(
            logits,
            requests.sampling,
            step.position_ids[step.logit_rows] + 1,
            slots=step.slots[step.layout.requests[step.logit_rows]],
            draft_vocab=self._subset,
        )
        rows = torch.arange(len(logits), device=logits.device)
        winners = (drawn.long() - self.tokens.start).clamp(min=0) // BLOCK
        blocks = shard.view(len(rows), -1, BLOCK)[rows, winners]
        # A NaN or an infinity anywhere in the shard must still reach the verifier.
        largest = logits.amax(1, keepdim=True)
        blocks = torch.where(largest < torch.inf, blocks, largest)
        summaries = self._ranks.gather(torch.cat([winners[:, None].double(), blocks.double()], 1))

        size = self._ranks.size
        joined = logits.new_full((len(rows), size, self._width // BLOCK, BLOCK), -torch.inf)
        owners = torch.arange(size, device=logits.device)[:, None]
        joined[rows, owners, summaries[..., 0].long()] = summaries[..., 1:].to(logits.dtype)
        return joined.flatten(1)[:, : self._vocab_size]
