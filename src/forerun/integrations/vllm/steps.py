"""vLLM's batches as our steps. Nothing here reads from the device.

vLLM schedules a step before the last has ended, so on the CPU it has only a bound on each position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.host import Phase, RequestTable, SpecMetadata, Work, lay_out_step, shape_step
from forerun.kernels.upload import upload


def step_of(table: RequestTable, batch: Any, draft_len: int) -> SpecMetadata:
    """Lays vLLM's `InputBatch` out. A request's slot is its index in vLLM's runner."""
    work = []
    columns = [batch.idx_mapping_np, batch.num_computed_tokens_np, batch.num_scheduled_tokens]
    columns += [batch.prefill_len_np, batch.is_prefilling_np]
    for slot, start, rows, prefill_len, prefills in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        if not prefills:
            work.append(Work(slot, Phase.DECODE, start, rows))
        elif start + rows < prefill_len:
            work.append(Work(slot, Phase.CHUNK, start, rows))
        else:
            # vLLM may pad a prompt's last token with empty drafts, to fit a graph.
            work.append(Work(slot, Phase.LAST_CHUNK, start, prefill_len - start))
    shape = shape_step(table, work, draft_len=draft_len)
    exact = upload(shape.work, table.device)
    exact[:, Work._fields.index("start")] = batch.positions[batch.query_start_loc[: len(work)]]
    return lay_out_step(table, shape, exact)


def own_rows(step: SpecMetadata, batch: Any, states: Tensor) -> Tensor:
    """Of vLLM's `states`, which may have padding, the step's T rows."""
    layout = step.layout
    if layout.num_rows == batch.num_scheduled_tokens.sum():
        return states[: layout.num_rows]
    return states[batch.query_start_loc[layout.requests] + layout.row_indices]


def own_logits(step: SpecMetadata, batch: Any, logits: Tensor) -> Tensor:
    """Of vLLM's `logits`, likewise, the step's R rows."""
    if len(logits) == len(step.logit_rows):
        return logits
    owners = step.layout.requests[step.logit_rows]
    within = torch.arange(len(owners), device=logits.device) - step.logit_offsets[owners]
    return logits[batch.cu_num_logits[owners] + within]


def verdict_of(step: SpecMetadata, lengths: Tensor, newest: Tensor) -> tuple[Tensor, Tensor]:
    """What each request emitted, from how many tokens that was [B] and the last of them [B]."""
    last = (lengths.long() - 1).clamp(min=0)
    tokens = F.pad(step.drafts.tokens, (0, 1)).scatter(1, last[:, None], newest.long()[:, None])
    return tokens, lengths
