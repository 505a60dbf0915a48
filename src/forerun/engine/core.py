"""The engine beneath `LLM`: requests of token ids in, steps out. It is for one thread."""

from contextlib import suppress
from typing import Any

import torch

from forerun.checkpoints.target import Target
from forerun.engine import memory
from forerun.engine.attention import AttentionBackend
from forerun.engine.cache import PagedCache
from forerun.engine.capture import set_up_graphs
from forerun.engine.pipeline import Pipeline
from forerun.engine.request import Request
from forerun.engine.runner import Runner
from forerun.engine.scheduler import Scheduler
from forerun.engine.sparse import SparseBackend, entry_cell_shapes
from forerun.engine.warm_up import compile_kernels
from forerun.host import RequestTable
from forerun.speculator import Speculator
from forerun.step_cost import MeasuredStepCost
from forerun.workers import SpecWorkerBase


class EngineCore:
    """Builds the cache, the scheduler and the graphs. `LLM` explains the arguments.

    Args:
        min_seq_len: How far `max_seq_len` may be lowered, if the cache can't hold it.
        fraction: The share of a GPU's spare memory that a cache of no given size takes.
    """

    def __init__(
        self,
        target: Target,
        worker: SpecWorkerBase,
        draft_model: Any,
        *,
        max_batch_size: int,
        max_seq_len: int,
        min_seq_len: int,
        prefill_chunk_size: int,
        kv_cache_tokens: int | None,
        fraction: float,
        prefix_caching: bool,
        cuda_graphs: bool | None,
        forced_acceptance: float | None,
    ) -> None:
        self.speculator = speculator = Speculator(
            worker,
            draft_model,
            max_batch_size,
            max_seq_len,
            target.vocab_size,
            target.device,
            target.ranks,
        )
        needs = speculator.needs
        if needs.thinking_tokens and forced_acceptance is not None:
            raise ValueError("forced_acceptance excludes use_relaxed_acceptance_for_thinking")
        if needs.branches and not target.takes_trees:
            raise ValueError(
                f"a {target.config.model_type} model can't verify trees, as each branch would pool "
                "its tokens differently: draft chains, without use_dynamic_tree"
            )
        # Drafts take cells beyond a request's own tokens.
        overhang = needs.max_drafts + needs.lookahead_cells
        cache = PagedCache(
            target.cache_shapes | entry_cell_shapes(target),
            num_slots=max_batch_size,
            cells_per_slot=max_seq_len + overhang,
            dtype=target.dtype,
            device=target.device,
        )
        attention = (SparseBackend if target.is_sparse else AttentionBackend)(
            target, cache, max_batch_size
        )
        self.runner = Runner(target, speculator, attention, forced_acceptance)
        if kv_cache_tokens is None:
            demand = memory.CacheDemand(max_batch_size, max_seq_len, min_seq_len, overhang)
            size = memory.default_cache_size(
                self.runner, demand, prefill_chunk_size, fraction, cuda_graphs is not False
            )
            cache.resize(size.cells)
            speculator.shorten(size.max_seq_len)
        else:
            cache.resize(kv_cache_tokens + overhang)
        if target.device.type == "cuda":
            compile_kernels(self.runner, prefill_chunk_size)
        set_up_graphs(self.runner, cuda_graphs)
        self.scheduler = Scheduler(
            speculator,
            cache,
            prefill_chunk_size,
            target.eos_token_ids,
            prefix_caching and not target.is_recurrent,
        )
        self._pipeline = Pipeline(self.scheduler, self.runner)
        speculator.adapt(lambda: MeasuredStepCost(self.runner), self.runner.graphs is not None)
        self.max_seq_len = speculator.max_seq_len

    @property
    def table(self) -> RequestTable:
        return self.speculator.table

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step(self) -> None:
        """Runs one step. If it raises, call it again."""
        try:
            self._pipeline.advance()
        except torch.OutOfMemoryError:
            raise
        except BaseException:
            # An interrupt can land between any two writes, so start again from the tokens alone.
            self.restart()
            raise
        self.retire()

    def retire(self) -> None:
        """Frees what the requests that have ended hold."""
        # The next step begins by retiring too, so this can wait if memory is short.
        with suppress(torch.OutOfMemoryError):
            self.scheduler.retire()

    def restart(self) -> None:
        """Drops all that was computed, and has every request prefill its tokens again."""
        self._pipeline.restart()
