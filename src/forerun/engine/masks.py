"""Token masks for structured output, at every node of a step's drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.engine.request import Request
from forerun.host import Phase, SpecMetadata


class StepMasks:
    """Asks each request's `token_mask` about each of its rows.

    Attributes:
        errors: What went wrong in the masks that raised.
    """

    def __init__(self, batch: Sequence[Request]) -> None:
        self._batch = batch
        self.errors: dict[Request, str] = {}

    def bitmask(self, step: SpecMetadata) -> Tensor:
        """[R, ceil(V / 32)]. This waits for the drafts."""
        words = -(-step.requests.vocab_size // 32)
        bitmask = torch.full((len(step.logit_rows), words), -1, dtype=torch.int32)
        offsets = step.logit_offsets.tolist()
        tokens, parents = step.drafts.tokens.tolist(), step.drafts.parents.tolist()
        for index, request in enumerate(self._batch):
            if request.token_mask is None or step.work[index].phase == Phase.CHUNK:
                continue
            rows = bitmask[offsets[index] : offsets[index + 1]]
            try:
                _fill_rows(request, rows, tokens[index], parents[index])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the caller's code must not cost its batch-mates anything
                self.errors[request] = f"token_mask failed: {error!r}"
        return bitmask.to(step.slots.device)


def _fill_rows(request: Request, rows: Tensor, tokens: list[int], parents: list[int]) -> None:
    assert request.token_mask is not None
    paths = {0: request.result.token_ids[:]}
    for row in range(len(rows)):
        if row:
            # A mask is never asked about a path that it forbids, or that has stopped.
            token, parent = tokens[row - 1], parents[row - 1]
            reachable = parent in paths and 0 <= token < 32 * rows.shape[1]
            if not reachable or not int(rows[parent, token // 32]) >> token % 32 & 1:
                continue
            path = [*paths[parent], token]
            if token in request.stop_tokens or len(path) >= request.max_tokens:
                continue
            paths[row] = path
        if (allowed := request.token_mask(paths[row])) is not None:
            if allowed.dtype != torch.int32 or allowed.numel() != rows.shape[1]:
                raise ValueError(f"it must give {rows.shape[1]} int32 words")
            rows[row] = allowed.flatten()
