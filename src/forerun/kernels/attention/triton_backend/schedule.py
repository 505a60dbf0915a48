"""Shares a pass's attention out among programs, on the device and once for all its layers.

An item is one query head of one row, among the heads that share a KV head. A tile is a run of one
request's items. A job attends one tile to one split of its cells, and has a program for each KV
head. The CPU knows only a bound on the number of jobs, so some are empty.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided, unspecialized
from forerun.kernels.attention.plan import PagedPlan
from forerun.kernels.attention.triton_backend import config as tuning
from forerun.kernels.attention.triton_backend.addresses import (
    ROW_NAMES,
    SEARCH_WIDTH,
    row_arguments,
)

_FIELDS = tl.constexpr(8)
_ENDLESS = tl.constexpr(2**30)


class Schedule(NamedTuple):
    """One launch's jobs, [jobs, 8] int32. The first `split_jobs` are for tiles that are split."""

    config: tuning.Config
    jobs: Tensor
    split_jobs: int


def schedule(
    plan: PagedPlan,
    config: tuning.Config,
    rows: range,
    *,
    group: int,
    resident: int,
    window: int | None,
) -> Schedule:
    """The jobs of the requests whose number of rows is in `rows`.

    Args:
        group: Query heads for each KV head.
        resident: How many jobs the GPU runs at once.
    """
    layout, window = plan.layout, window or _ENDLESS.value
    limits = [min(limit, rows[-1]) for limit in layout.row_limits if limit >= rows[0]]
    tiles = sum(-(-limit * group // config.tile) for limit in limits)
    tiles = min(tiles, layout.num_rows * group // config.tile + len(limits))
    max_cells = min(plan.max_seqlen_k, window + rows[-1])
    max_splits = max(1, min(max_cells // config.min_split, tuning.MAX_SPLITS))
    budget = tuning.WAVES * resident
    split_jobs = min(budget, tiles * max_splits) if max_splits > 1 else 0
    jobs = layout.slots.new_empty(split_jobs + tiles, _FIELDS.value, dtype=torch.int32)
    tree_starts = layout.starts if layout.tree is None else layout.tree.starts
    schedule_kernel[len(jobs),](
        **row_arguments(layout),
        **strided(slots=layout.slots, starts=layout.starts, tree_starts=tree_starts),
        has_tree=int(layout.tree is not None),
        jobs=jobs,
        split_jobs=split_jobs,
        min_rows=rows[0],
        max_rows=rows[-1],
        window=window,
        resident=resident,
        budget=budget,
        min_split=config.min_split,
        long_split=tuning.LONG_SPLIT,
        max_splits=max_splits,
        group=group,
        tile_size=config.tile,
        num_warps=1,
    )
    return Schedule(config, jobs, split_jobs)


@triton.jit(
    do_not_specialize=(
        *ROW_NAMES,
        *unspecialized("slots", "starts", "tree_starts"),
        *("has_tree", "split_jobs", "min_rows", "max_rows", "window", "resident", "budget"),
        *("max_splits", "group"),
    )
)
def schedule_kernel(
    offsets: tl.tensor,
    offsets_strides: tl.tensor,
    batch: tl.tensor,
    slots: tl.tensor,
    slots_strides: tl.tensor,
    starts: tl.tensor,
    starts_strides: tl.tensor,
    tree_starts: tl.tensor,
    tree_starts_strides: tl.tensor,
    has_tree: tl.tensor,
    jobs: tl.tensor,
    split_jobs: tl.tensor,
    min_rows: tl.tensor,
    max_rows: tl.tensor,
    window: tl.tensor,
    resident: tl.tensor,
    budget: tl.tensor,
    min_split: tl.tensor,
    long_split: tl.tensor,
    max_splits: tl.tensor,
    group: tl.tensor,
    tile_size: tl.tensor,
) -> None:
    """One program finds one job. Splits follow the live lengths, so a graph stays balanced."""
    layout = (offsets, offsets_strides, starts, starts_strides, batch)
    rule = (min_rows, max_rows, window, group, tile_size)
    total = tl.zeros((), tl.int64)
    for first in range(0, batch, SEARCH_WIDTH):
        tiles, cells = _measure(first + tl.arange(0, SEARCH_WIDTH), layout, rule)
        total += tl.sum(tiles.to(tl.int64) * cells)
    # No split is shorter than this, so no more than `budget` jobs are splits.
    span = tl.maximum(tl.minimum(total // resident, long_split), min_split)
    span = tl.maximum(span, (total + budget - 1) // budget).to(tl.int32)

    is_split = tl.program_id(0) < split_jobs
    job = tl.program_id(0) - tl.where(is_split, 0, split_jobs)
    request, jobs_before, jobs_seen = 0, 0, 0
    for first in range(0, batch, SEARCH_WIDTH):
        requests = first + tl.arange(0, SEARCH_WIDTH)
        tiles, cells = _measure(requests, layout, rule)
        splits = _count_splits(cells, span, max_splits)
        counts = tl.where((splits > 1) == is_split, tiles * splits, 0)
        is_before = (requests < batch) & (jobs_seen + tl.cumsum(counts, 0) <= job)
        request += tl.sum(is_before.to(tl.int32))
        jobs_before += tl.sum(tl.where(is_before, counts, 0))
        jobs_seen += tl.sum(counts)

    exists, request, job = request < batch, tl.minimum(request, batch - 1), job - jobs_before
    own_tiles, own_cells = _measure(request, layout, rule)
    own_splits = _count_splits(own_cells, span, max_splits)
    first_row = tl.load(offsets + request * offsets_strides)
    tree_start = tl.load(tree_starts + request * tree_starts_strides).to(tl.int32)
    entry = jobs + tl.program_id(0) * _FIELDS
    tl.store(entry, tl.where(exists, own_splits, 0))
    tl.store(entry + 1, job % own_splits)
    # A prompt's last tiles see the most cells, so they start first.
    tl.store(entry + 2, (own_tiles - 1 - job // own_splits) * tile_size)
    tl.store(entry + 3, first_row)
    tl.store(entry + 4, tl.load(offsets + (request + 1) * offsets_strides) - first_row)
    tl.store(entry + 5, tl.load(slots + request * slots_strides))
    tl.store(entry + 6, tl.load(starts + request * starts_strides))
    tl.store(entry + 7, tl.where(has_tree != 0, tree_start, _ENDLESS))


@triton.jit
def read_job(jobs: tl.tensor, job: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its tile's splits (0 if it is empty), its own split, and the tile's first item; then its
    request's first row, number of rows, slot, first new cell and first tree cell."""
    entry = jobs + job * _FIELDS
    splits, split, first_item = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first_row, num_rows = tl.load(entry + 3).to(tl.int64), tl.load(entry + 4)
    slot, start, tree_start = tl.load(entry + 5), tl.load(entry + 6), tl.load(entry + 7)
    return splits, split, first_item, first_row, num_rows, slot, start, tree_start


@triton.jit
def _measure(requests: tl.tensor, layout: tl.tuple, rule: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Each request's tiles in this launch, and about how many cells each of them reads."""
    offsets, offsets_stride, starts, starts_stride, batch = layout
    min_rows, max_rows, window, group, tile_size = rule
    exists = requests < batch
    ends = tl.load(offsets + (requests + 1) * offsets_stride, exists, 0)
    rows = (ends - tl.load(offsets + requests * offsets_stride, exists, 0)).to(tl.int32)
    start = tl.load(starts + requests * starts_stride, exists, 0).to(tl.int32)
    tiles = (rows * group + tile_size - 1) // tile_size
    tiles = tl.where((rows >= min_rows) & (rows <= max_rows), tiles, 0)
    return tiles, tl.minimum(start, window) + rows


@triton.jit
def _count_splits(cells: tl.tensor, span: tl.tensor, max_splits: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(cells // span, 1), max_splits)
