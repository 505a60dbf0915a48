"""The drafter's KV caches: vLLM allocates, shares and frees them, and our attention uses them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.host import RowLayout, SpecMetadata
from forerun.integrations.vllm import internals
from forerun.kernels.attention import AttentionKind, PagedPlan, paged_attention, store_kv
from forerun.models.attention import CacheKey

_SCRATCH_PAGE_SIZE = 16


class _Backend(internals.AttentionBackend):
    """vLLM never runs it, and only hands it block tables."""

    get_name = staticmethod(lambda: "FORERUN")
    get_impl_cls = staticmethod(lambda: None)
    get_builder_cls = staticmethod(internals.block_table_builder)


class CacheLayer(nn.Module, internals.AttentionLayerBase):
    """Stands among vLLM's attention layers for one of the drafter's caches.

    Args:
        keys, values: [T, KV heads, D], like those that it will hold.
    """

    def __init__(self, number: int, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.name = f"forerun.caches.{number}"
        self._cell = {
            "num_kv_heads": keys.shape[1],
            "head_size": keys.shape[2],
            "head_size_v": values.shape[2],
            "dtype": keys.dtype,
        }

    def get_attn_backend(self) -> type:
        return _Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = internals.AttentionSpec(block_size=vllm_config.cache_config.block_size, **self._cell)
        return internals.FullAttentionManager.layer_config(spec)


class DraftAttention:
    """The `AttentionMetadata` of one step. Only the drafter attends through it.

    Args:
        layers: By the number of their cache. A dummy run adds those that are missing.
        block_tables: [B or more, blocks] by each layer's name. A dummy run has none, and gets one
            page of scratch for each cache.
        max_len: vLLM allocates no cell past this many.
    """

    spec_dec_fields = ("layout",)

    def __init__(
        self,
        step: SpecMetadata,
        layers: dict[int, CacheLayer],
        block_tables: Mapping[str, Tensor] | None,
        max_len: int,
    ) -> None:
        self.layout = step.layout
        self._layers, self._block_tables, self._max_len = layers, block_tables, max_len
        lookahead = step.requests.needs.lookahead_cells
        self._limits = tuple(work.start + work.num_rows + lookahead for work in step.work)
        # By the address of a block table, which the layers of one of vLLM's groups share.
        self._tables: dict[int, Tensor] = {}
        self._plans: dict[int, tuple[RowLayout, PagedPlan]] = {}

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        return paged_attention(queries, *self.store(cache, keys, values), kind)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> tuple[Tensor, PagedPlan]:
        if self._block_tables is None:
            self._layers.setdefault(cache.number, CacheLayer(cache.number, keys, values))
            cell = keys.shape[1], keys.shape[2] + values.shape[2]
            pool = keys.new_zeros(1, _SCRATCH_PAGE_SIZE, *cell)
            table = self.layout.slots.new_zeros((len(self._limits), 0), dtype=torch.int32)
        else:
            layer: Any = self._layers[cache.number]
            pool, table = layer.kv_cache.transpose(1, 2), self._block_tables[layer.name]
        plan = self._plan(table, pool.shape[1])
        store_kv(keys, values, pool, plan)
        return pool, plan

    def read(self, cache: CacheKey, queries: Tensor, kind: AttentionKind) -> Tensor:
        raise ValueError("a drafter that reads the target's KV cache isn't supported inside vLLM")

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        """A chain's accepted cells are in place already."""

    def _plan(self, table: Tensor, page_size: int) -> PagedPlan:
        key = table.data_ptr()
        if key not in self._tables:
            # Drafts past the context's end are never verified. Their cells go to the null block.
            allocated = table[: len(self._limits), : -(-self._max_len // page_size)]
            missing = -(-max(self._limits) // page_size) - allocated.shape[1]
            self._tables[key] = F.pad(allocated, (0, missing)) if missing > 0 else allocated
        if key not in self._plans or self._plans[key][0] is not self.layout:
            in_order = replace(
                self.layout, slots=torch.arange(len(self._limits), device=table.device)
            )
            plan = PagedPlan(in_order, self._tables[key], page_size, self._limits)
            self._plans[key] = self.layout, plan
        return self._plans[key][1]
