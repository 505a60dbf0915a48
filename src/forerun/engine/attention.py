"""How a step's passes reach what the engine remembers of each sequence."""

from collections.abc import Mapping

from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.cache import PagedCache
from forerun.engine.pages import PAGE_SIZE, pages_for
from forerun.engine.recurrent import LayerStates, SlotRecurrence, allocate_states
from forerun.host import Phase, RowLayout, SpecMetadata
from forerun.kernels.attention import AttentionKind, PagedPlan, move_path, paged_attention, store_kv
from forerun.kernels.attention.pools import LayerCache
from forerun.models.attention import CacheKey, cell_shape, is_latent


class AttentionBackend:
    """The state of the target's layers, which outlives a step."""

    def __init__(self, target: Target, cache: PagedCache, num_slots: int) -> None:
        self.cache = cache
        self.states = allocate_states(target, num_slots)

    def metadata(self, step: SpecMetadata) -> "PagedAttention":
        return PagedAttention(self.cache, self.states, step)


class PagedAttention:
    """The engine's `AttentionMetadata` for one step."""

    spec_dec_fields: tuple[str, ...] = ("layout",)

    def __init__(
        self, cache: PagedCache, states: Mapping[int, LayerStates], step: SpecMetadata
    ) -> None:
        self.layout = step.layout
        self.recurrence = SlotRecurrence(states, step.layout) if states else None
        self._phases = step.phases
        self._cache = cache
        self._lookahead = step.requests.needs.lookahead_cells
        self._row_ends = tuple(work.start + work.num_rows for work in step.work)
        self._plan = self._plan_for(step.layout, lookahead=0)
        self._target_plan = self._plan

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        return paged_attention(queries, self.store(cache, keys, values), self._plan, kind)

    def read(self, cache: CacheKey, queries: Tensor, kind: AttentionKind) -> Tensor:
        return paged_attention(queries, self._cache[cache], self._current_plan(), kind)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> LayerCache:
        """Stores the rows of the current layout, and returns the pool that holds them."""
        pool = self._cache.layer(cache, cell_shape(keys, values))
        pools = (pool, pool[..., : values.shape[2]]) if is_latent(keys, values) else pool
        store_kv(keys, values, pools, self._current_plan())
        return pools

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        if layout.tree is not None:
            for pool in self._cache.target_pools:
                move_path(pool, self._target_plan, path)
        # Last, as a repeated step stores the cells again but can't take a state back.
        if self.recurrence is not None:
            self.recurrence.commit(path, keeps_all=self._phases != Phase.DECODE.value)

    def _current_plan(self) -> PagedPlan:
        if self._plan.layout is not self.layout:
            self._plan = self._plan_for(self.layout, self._lookahead)
        return self._plan

    def _plan_for(self, layout: RowLayout, lookahead: int) -> PagedPlan:
        # Whole pages, so that the CPU's kernels meet few distinct shapes.
        limits = tuple(pages_for(end + lookahead) * PAGE_SIZE for end in self._row_ends)
        return PagedPlan(layout, self._cache.page_table, PAGE_SIZE, limits)
