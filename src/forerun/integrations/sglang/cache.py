"""Our attention on SGLang's KV pools, and on the drafter's, whose cells are numbered alike."""

from dataclasses import replace

import torch
from torch import Tensor

from forerun.host import Phase, RowLayout, SpecMetadata
from forerun.kernels.attention import AttentionKind, PagedPlan, move_path, paged_attention, store_kv
from forerun.kernels.upload import upload
from forerun.models.attention import CacheKey

# Bounds on a request's cells are rounded up to this, so that a CPU's kernels meet few shapes.
_ROUNDING = 16


class Pools:
    """The KV pools of the target's layers and of the drafter's.

    SGLang allocates no cell past a prompt until it decodes. So each slot has `lookahead` spare
    cells at the end of the drafter's pools, which serve the step that prefills.

    Attributes:
        drafter: [cells, KV heads, Dk + Dv] by the cache's number. Until `allocate`, a pool has one
            cell, and appears when the drafter first stores to it.
    """

    def __init__(self, num_slots: int, lookahead: int) -> None:
        self.target: dict[int, tuple[Tensor, Tensor]] = {}
        self.drafter: dict[int, Tensor] = {}
        self.lookahead, self.num_spare = lookahead, num_slots * lookahead
        self._first_spare = 0
        self._using_spare: set[int] = set()

    @property
    def bytes_per_cell(self) -> int:
        """Of the drafter's pools."""
        return sum(pool[0].nbytes for pool in self.drafter.values())

    def allocate(self, target: dict[int, tuple[Tensor, Tensor]], num_cells: int) -> None:
        self.target, self._first_spare = target, num_cells
        for number, pool in self.drafter.items():
            self.drafter[number] = pool.new_zeros(num_cells + self.num_spare, *pool.shape[1:])

    def table(self, step: SpecMetadata, req_to_token: Tensor, rows: Tensor) -> Tensor:
        """[B, cells], where the step's cells lie, given SGLang's table and its `rows` [B]."""
        table = req_to_token[rows, : max(cell_limits(step, self.lookahead))]
        if not self.lookahead:
            return table
        if step.work[0].phase != Phase.DECODE:
            places = [(i, w.slot, w.start + w.num_rows) for i, w in enumerate(step.work)]
            requests, cells, spare = self._spare_cells(places, table.device)
            table[requests, cells] = spare.to(table.dtype)
            self._using_spare.update(work.slot for work in step.work)
        elif places := [
            (i, w.slot, w.start) for i, w in enumerate(step.work) if w.slot in self._using_spare
        ]:
            # A drafter may keep something there: a draft model has run the newest token.
            requests, cells, spare = self._spare_cells(places, table.device)
            for pool in self.drafter.values():
                pool[table[requests, cells]] = pool[spare]
            self._using_spare.difference_update(work.slot for work in step.work)
        return table

    def _spare_cells(
        self, places: list[tuple[int, int, int]], device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each (request, slot, prompt's end): where in the table, and which spare cells."""
        requests, slots, ends = upload(places, device).T[..., None]
        ahead = torch.arange(self.lookahead, device=device)
        return requests, ends + ahead, self._first_spare + slots * self.lookahead + ahead


def cell_limits(step: SpecMetadata, lookahead: int) -> tuple[int, ...]:
    ends = (work.start + work.num_rows + lookahead for work in step.work)
    return tuple(end + -end % _ROUNDING for end in ends)


class StepAttention:
    """The `AttentionMetadata` of one step. `table` is [B, cells]."""

    spec_dec_fields = ("layout",)

    def __init__(self, step: SpecMetadata, pools: Pools, table: Tensor) -> None:
        self.layout, self._step, self._pools, self._table = step.layout, step, pools, table
        self._in_order = torch.arange(len(table), device=table.device)
        self.target_plan = self._plan_for(lookahead=0)
        self._planned = self.layout, self.target_plan

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        self.store(cache, keys, values)
        return self.read(cache, queries, kind)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> None:
        if cache.is_draft and cache.number not in self._pools.drafter:
            channels = keys.shape[2] + values.shape[2]
            self._pools.drafter[cache.number] = keys.new_zeros(1, keys.shape[1], channels)
        store_kv(keys, values, self._pool(cache), self._plan())

    def read(self, cache: CacheKey, queries: Tensor, kind: AttentionKind) -> Tensor:
        return paged_attention(queries, self._pool(cache), self._plan(), kind)

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        if layout.tree is not None:
            move_path(list(self._pools.target.values()), self.target_plan, path)

    def _pool(self, cache: CacheKey) -> Tensor | tuple[Tensor, Tensor]:
        return (self._pools.drafter if cache.is_draft else self._pools.target)[cache.number]

    def _plan(self) -> PagedPlan:
        if self._planned[0] is not self.layout:
            self._planned = self.layout, self._plan_for(self._pools.lookahead)
        return self._planned[1]

    def _plan_for(self, lookahead: int) -> PagedPlan:
        in_order = replace(self.layout, slots=self._in_order)
        return PagedPlan(in_order, self._table, 1, cell_limits(self._step, lookahead))
