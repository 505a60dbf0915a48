"""The engine's `SparseAttention`.

A window, and the inputs of a compressor's open group, wait in rings: the last few committed rows of
each slot, by position. A pass reads the rings and its own rows, and only `commit_path` writes to
them, so no draft has to be taken back. An entry is stored at once, under its group's last cell: one
that pools a rejected draft is made again before any row sees it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.engine.attention import AttentionBackend, PagedAttention
from forerun.engine.cache import PagedCache
from forerun.engine.pages import PAGE_SIZE
from forerun.host import Phase, RowLayout, SpecMetadata
from forerun.kernels.attention import AttentionKind, paged_attention
from forerun.kernels.sparse import (
    Selection,
    all_entries,
    best_entries,
    entry_spacing,
    sparse_attention,
)
from forerun.models.attention import CacheKey, latent_values
from forerun.models.sparse import Compressor, Indexer


def entry_cell_shapes(target: Target) -> dict[int, tuple[int, int]]:
    """For each layer that has entries, one token's share of them, as a cell of the paged cache."""
    return {
        layer: (1, -(-shapes.entry_size // entry_spacing(shapes.ratio, PAGE_SIZE)))
        for layer, shapes in target.ring_shapes.items()
        if shapes.entry_size
    }


class SparseBackend(AttentionBackend):
    def __init__(self, target: Target, cache: PagedCache, num_slots: int) -> None:
        super().__init__(target, cache, num_slots)
        self._rings = {
            layer: [
                torch.zeros((num_slots + 1, *shape), dtype=target.dtype, device=target.device)
                for shape in shapes.rings
            ]
            for layer, shapes in target.ring_shapes.items()
        }

    def metadata(self, step: SpecMetadata) -> "SparsePagedAttention":
        return SparsePagedAttention(self.cache, self._rings, step)


class SparsePagedAttention(PagedAttention):
    """`first_selections` has a row per request, for each draft cache that selects only once."""

    spec_dec_fields = (*PagedAttention.spec_dec_fields, "first_selections")

    def __init__(
        self, cache: PagedCache, rings: Mapping[int, list[Tensor]], step: SpecMetadata
    ) -> None:
        super().__init__(cache, {}, step)
        self._rings, self._recent = rings, _RecentRows(step.layout)
        self.first_selections: dict[CacheKey, Selection] = {}

    def attend_selected(
        self,
        cache: CacheKey,
        queries: Tensor,
        cells: Tensor,
        value_size: int,
        kind: AttentionKind,
        choice: Indexer | Selection,
    ) -> tuple[Tensor, Selection | None]:
        keys = cells[:, None]
        pool = self.store(cache, keys, latent_values(keys, value_size))[0]
        plan, size = self._current_plan(), queries.shape[2]
        if cache in self.first_selections:
            choice = Selection(
                *(part[self.layout.requests] for part in self.first_selections[cache])
            )
        elif isinstance(choice, Indexer):
            is_kept = cache.is_draft and choice.selects_once
            if plan.max_seqlen_k <= choice.budget and not is_kept:
                latent = pool[..., :size], pool[..., :value_size]
                return paged_attention(queries, latent, plan, kind), None
            choice = best_entries(*choice[:2], pool[:, 0, size:], plan, choice.budget)
            if is_kept:
                last_rows = self.layout.last_rows
                self.first_selections[cache] = Selection(*(part[last_rows] for part in choice))
        sources = [(pool[:, 0, :size], choice)]
        return sparse_attention(queries, sources, value_size, kind.scale), choice

    def attend_recent(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        kind: AttentionKind,
        compressor: Compressor | None,
    ) -> Tensor:
        rings, size, plan = self._rings[layer], queries.shape[2], self._target_plan
        sources = [(self._recent.join(rings[0], keys), self._recent.window(rings[0].shape[1]))]
        if compressor is not None:
            pool, ratio = self._store_entries(layer, rings[1], compressor), compressor.ratio
            if (indexer := compressor.indexer) is None:
                selection = all_entries(plan, ratio)
            else:
                selection = best_entries(*indexer[:2], pool[:, size:], plan, indexer.budget, ratio)
            sources.append((pool[:, :size], selection))
        return sparse_attention(queries, sources, size, kind.scale, kind.sinks)

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        super().commit_path(layout, path)
        if self._rings:
            accepted = (path >= 0).sum(1)
            self._recent.commit(
                accepted.where(self._phases == Phase.DECODE.value, layout.row_counts)
            )

    def _store_entries(self, layer: int, ring: Tensor, compressor: Compressor) -> Tensor:
        """Pools the groups that end in this pass, and returns the layer's pool of entries."""
        ratio, plan = compressor.ratio, self._target_plan
        if (key := ("groups", ratio, compressor.span)) not in plan.shared:
            plan.shared[key] = self._groups(ratio, compressor.span)
        sources, positions, places = plan.shared[key]
        groups = self._recent.join(ring, compressor.inputs)[sources]
        entries = compressor.pool(groups.where(positions[..., None] >= 0, 0), positions)
        cells = self._cache[CacheKey(False, layer)]
        pool = cells.view(len(cells) // entry_spacing(ratio, PAGE_SIZE), -1)[:, : entries.shape[1]]
        return pool.index_copy_(0, places, entries)

    def _groups(self, ratio: int, span: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows [G, span] and positions [G, span] of each group, and its place [G] in the pool.

        G is only a bound. The groups that it adds go to the reserved page.
        """
        plan, layout = self._target_plan, self._target_plan.layout
        ends_group = layout.is_real & (layout.cells % ratio == ratio - 1)
        most = sum(-(-limit // ratio) for limit in layout.row_limits)
        rows = ends_group.byte().topk(min(most, layout.num_rows), sorted=False).indices
        places = plan.row_cells[rows] // entry_spacing(ratio, PAGE_SIZE)
        positions = layout.cells[rows, None] + torch.arange(1 - span, 1, device=rows.device)
        return self._recent.window(span).places[rows].flip(1), positions, places * ends_group[rows]


@dataclass(eq=False)
class _RecentRows:
    """One pass's use of rings [slots, span, W], in which position p lies at p % span."""

    layout: RowLayout
    _windows: dict[int, Selection] = field(default_factory=dict)
    _pending: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def join(self, ring: Tensor, rows: Tensor) -> Tensor:
        """[B * span + T, W], the batch's rings and then `rows`, which `commit` will add to them."""
        self._pending.append((ring, rows.contiguous()))
        return torch.cat([ring[self.layout.slots].flatten(0, 1), rows])

    def window(self, span: int) -> Selection:
        """Where `join` has each row's last `span` positions, newest first."""
        if span not in self._windows:
            layout = self.layout
            ages = torch.arange(span, device=layout.slots.device)
            requests, indices = layout.requests[:, None], layout.row_indices[:, None]
            own = len(layout.slots) * span + layout.offsets[requests] + indices - ages
            committed = requests * span + (layout.cells[:, None] - ages) % span
            places = own.where(ages <= indices, committed)
            self._windows[span] = Selection(places, (layout.cells + 1).clamp(max=span))
        return self._windows[span]

    def commit(self, kept: Tensor) -> None:
        """Keeps each request's first `kept` [B] rows. It allocates nothing once it has written."""
        layout, places = self.layout, {}
        slots, ages = layout.slots[layout.requests], kept[layout.requests] - 1 - layout.row_indices
        for padding_slot, span in {(len(ring) - 1, ring.shape[1]) for ring, _ in self._pending}:
            is_kept = layout.is_real & (ages >= 0) & (ages < span)
            places[span] = slots.where(is_kept, padding_slot) * span + layout.cells % span
        for ring, rows in self._pending:
            ring.flatten(0, 1).index_copy_(0, places[ring.shape[1]], rows)
