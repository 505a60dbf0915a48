"""Sparse attention in PyTorch: gather a few rows' entries, then work on them densely."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Rows are taken in groups that gather about this many values.
GROUP_VALUES = 1 << 22


def score_entries(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    page_table: Tensor,
    slots: Tensor,
    counts: Tensor,
    page_size: int,
    ratio: int,
    spacing: int,
    width: int,
) -> Tensor:
    """[T, width] scores, which are -inf from each row's `counts` on."""
    entries, dtype, scores = torch.arange(width, device=keys.device), _precise(keys), []
    for rows in _groups(len(queries), width * max(queries.shape[1:])):
        is_live = entries < counts[rows, None]
        cells = (entries * ratio + (ratio - 1)) * is_live
        pages = page_table[slots[rows, None], cells // page_size].long()
        gathered = keys[(pages * page_size + cells % page_size) // spacing].to(dtype)
        by_head = (queries[rows].to(dtype) @ gathered.mT).relu_()
        scores.append((weights[rows, None].to(dtype) @ by_head)[:, 0].where(is_live, -torch.inf))
    return torch.cat(scores)


def sparse_attention(
    queries: Tensor,
    sources: Sequence[tuple[Tensor, Tensor, Tensor]],
    value_size: int,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    dtype, outputs = _precise(queries), []
    width = sum(places.shape[1] for _, places, _ in sources)
    for rows in _groups(len(queries), width * queries.shape[2]):
        gathered, live = [], []
        for pool, places, counts in sources:
            live.append(torch.arange(places.shape[1], device=pool.device) < counts[rows, None])
            gathered.append(pool[places[rows] * live[-1]])
        is_live = torch.cat(live, 1)
        # What isn't selected may hold NaN, which a weight of 0 wouldn't silence.
        keys = torch.cat(gathered, 1).where(is_live[..., None], 0).to(dtype)
        scores = (queries[rows].to(dtype) @ keys.mT * scale).where(is_live[:, None], -torch.inf)
        log_totals = scores.logsumexp(-1, keepdim=True).clamp(min=torch.finfo(dtype).min)
        if sinks is not None:
            log_totals = log_totals.logaddexp(sinks[:, None].to(dtype))
        outputs.append((scores - log_totals).exp() @ keys[..., :value_size])
    return torch.cat(outputs).to(queries.dtype)


def _groups(num_rows: int, values_each: int) -> Iterator[slice]:
    step = max(GROUP_VALUES // values_each, 1)
    return (slice(first, first + step) for first in range(0, num_rows, step))


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
