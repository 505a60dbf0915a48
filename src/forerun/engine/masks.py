"""Token masks for structured output, at every node of a step's drafts."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.engine.constraints import Bits, allows, words_for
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
        words = words_for(step.requests.vocab_size)
        bitmask = np.full((len(step.logit_rows), words), -1, np.int32)
        offsets = step.logit_offsets.tolist()
        tokens, parents = step.drafts.tokens.tolist(), step.drafts.parents.tolist()
        for index, request in enumerate(self._batch):
            if request.token_mask is None or step.work[index].phase == Phase.CHUNK:
                continue
            rows = bitmask[offsets[index] : offsets[index + 1]]
            try:
                _fill_rows(request, rows, tokens[index], parents[index])
            except ValueError as error:  # it must not cost the other requests anything
                self.errors[request] = str(error)
        return torch.from_numpy(bitmask).to(step.slots.device)


def _fill_rows(request: Request, rows: Bits, tokens: list[int], parents: list[int]) -> None:
    """Walks the tree depth first, so that a grammar moves by one token from node to node."""
    assert request.token_mask is not None
    output = request.result.token_ids
    children = defaultdict(list)
    for row in range(1, len(rows)):
        children[parents[row - 1]].append(row)
    to_visit: list[tuple[int, tuple[int, ...]]] = [(0, ())]
    while to_visit:
        row, drafts = to_visit.pop()
        request.token_mask.fill(rows[row], output, drafts)
        # A mask is never asked about a path that it forbids, or that has ended.
        if len(output) + len(drafts) + 1 < request.max_tokens:
            for child in reversed(children[row]):
                token = tokens[child - 1]
                if allows(rows[row], token) and token not in request.stop_tokens:
                    to_visit.append((child, (*drafts, token)))
