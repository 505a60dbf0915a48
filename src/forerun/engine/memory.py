"""How large the KV cache is, if the caller doesn't say."""

import gc
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from forerun.engine.pages import PAGE_SIZE, pages_for
from forerun.engine.runner import Runner
from forerun.host import WorkerNeeds
from forerun.host.step import MAX_BACKLOG

CPU_CACHE_TOKENS = 65_536
# The shares of the machine's memory for a CPU's whole cache, and for prefixes that nobody is using.
CPU_CACHE_FRACTION, CPU_PREFIX_FRACTION = 1 / 4, 1 / 32
CGROUP_LIMITS = [
    Path("/sys/fs/cgroup", one) for one in ("memory.max", "memory/memory.limit_in_bytes")
]
# The share of the spare memory that the cache takes. Who loaded the model has work of their own.
FRACTION_ALONE, FRACTION_BESIDE_CALLER = 0.9, 0.5
# For what doesn't grow with a step: kernels, graphs' own data, the allocator's rounding.
FIXED_HEADROOM = 512 << 20
# A default `max_seq_len` gives way to the memory, but not below this.
MIN_DEFAULT_SEQ_LEN = 512


class CacheDemand(NamedTuple):
    """What the requests could use.

    Attributes:
        min_seq_len: The lowest that `max_seq_len` may be set to, if memory is short.
        overhang: The cells that drafts take beyond a request's own tokens.
    """

    max_batch_size: int
    max_seq_len: int
    min_seq_len: int
    overhang: int

    def cells(self, seq_len: int) -> int:
        """For one request of that length, in whole pages."""
        return pages_for(seq_len + self.overhang) * PAGE_SIZE


class CacheSize(NamedTuple):
    cells: int
    max_seq_len: int


def cache_fraction(
    given: float | None, kv_cache_tokens: int | None, device: torch.device, is_loaded: bool
) -> float:
    """Checks `LLM`'s `free_gpu_memory_fraction`, or supplies its default."""
    if given is None:
        return FRACTION_BESIDE_CALLER if is_loaded else FRACTION_ALONE
    if not 0 < given <= 1:
        raise ValueError(f"free_gpu_memory_fraction must be above 0 and at most 1, not {given}")
    if kv_cache_tokens is not None:
        raise ValueError("free_gpu_memory_fraction excludes kv_cache_tokens")
    if not has_own_memory(device):
        raise ValueError(f"free_gpu_memory_fraction needs a CUDA device, not {device}")
    return given


def default_cache_size(
    runner: Runner, demand: CacheDemand, chunk_size: int, fraction: float, uses_graphs: bool
) -> CacheSize:
    """On a GPU, this runs dummy runs first. No request may have been admitted yet."""
    target, table = runner.target, runner.speculator.table
    if not has_own_memory(table.device):
        return _size_for_cpu(runner, demand)

    # These make the drafter's caches and the worker's buffers, which are then no longer a guess.
    with torch.no_grad():
        for shape in runner.dummy_shapes()[:2]:
            runner.execute(shape)
    headroom = step_bytes(
        target.config,
        table.needs,
        vocab_size=target.vocab_size,
        item_bytes=target.dtype.itemsize,
        recurrent_layers=len(target.state_shapes),
        batch=demand.max_batch_size,
        chunk_size=chunk_size,
    )
    # Graphs keep a pool of their own, which eager steps can't borrow.
    spare = free_bytes(table.device) - FIXED_HEADROOM - headroom * (2 if uses_graphs else 1)
    spare = _least_of_ranks(runner, spare)
    cell_bytes = runner.attention.cache.cell_bytes(table.needs.draft_caches)
    size = fit_cache(demand, spare, cell_bytes, fraction)
    if size.max_seq_len < demand.max_seq_len:
        warnings.warn(
            f"max_seq_len is {size.max_seq_len}, not {demand.max_seq_len}, as the KV cache's share "
            "of the GPU's memory holds no more. Set max_seq_len to choose another.",
            stacklevel=4,
        )
    return size


def _size_for_cpu(runner: Runner, demand: CacheDemand) -> CacheSize:
    """Also limits the prefixes that the cache keeps, which would come to touch all its pages."""
    cache, memory = runner.attention.cache, _least_of_ranks(runner, machine_bytes())
    cell_bytes = max(cache.cell_bytes(runner.speculator.table.needs.draft_caches), 1)
    wanted = demand.max_batch_size * (demand.max_seq_len + demand.overhang)
    share = int(memory * CPU_CACHE_FRACTION) // cell_bytes
    tokens = max(min(wanted, CPU_CACHE_TOKENS, share), demand.max_seq_len)
    prefix_tokens = min(int(memory * CPU_PREFIX_FRACTION) // cell_bytes, tokens)
    cache.max_idle_pages = prefix_tokens // PAGE_SIZE
    logging.getLogger(__name__).info(
        "The KV cache grows with use, to at most %d tokens (%d MiB). "
        "It keeps %d tokens (%d MiB) of finished requests' prefixes.",
        *(tokens, tokens * cell_bytes >> 20, prefix_tokens, prefix_tokens * cell_bytes >> 20),
    )
    return CacheSize(tokens + demand.overhang, demand.max_seq_len)


def _least_of_ranks(runner: Runner, value: int) -> int:
    if (ranks := runner.speculator.table.ranks) is None:
        return value
    return int(ranks.gather(torch.tensor([value], device=runner.speculator.table.device)).min())


def fit_cache(demand: CacheDemand, spare_bytes: int, cell_bytes: int, fraction: float) -> CacheSize:
    """Takes `fraction` of the spare bytes: more if one sequence needs it, less if all need less."""
    most = demand.max_batch_size * demand.cells(demand.max_seq_len)
    if not cell_bytes:
        return CacheSize(most, demand.max_seq_len)
    page_bytes = cell_bytes * PAGE_SIZE
    spare_cells = max(spare_bytes, 0) // page_bytes * PAGE_SIZE
    if spare_cells < demand.cells(demand.min_seq_len):
        raise ValueError(
            f"one sequence of {demand.min_seq_len} tokens needs "
            f"{demand.cells(demand.min_seq_len) * cell_bytes / 2**20:,.0f} MiB of KV cache, but "
            f"the GPU has {max(spare_bytes, 0) / 2**20:,.0f} MiB beyond a step's own needs. Lower "
            "max_seq_len, max_batch_size or prefill_chunk_size, or set kv_cache_tokens"
        )
    share = int(spare_bytes * fraction) // page_bytes * PAGE_SIZE
    cells = min(max(share, demand.cells(demand.min_seq_len)), most)
    return CacheSize(cells, min(demand.max_seq_len, cells - demand.overhang))


def step_bytes(
    config: Any,
    needs: WorkerNeeds,
    *,
    vocab_size: int,
    item_bytes: int,
    recurrent_layers: int,
    batch: int,
    chunk_size: int,
) -> int:
    """A generous estimate of what the largest step allocates, for a model of that config."""
    hidden = config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None) or 1
    dense = getattr(config, "intermediate_size", None)
    dense = dense if isinstance(dense, int) else 4 * hidden
    routed = experts * ((getattr(config, "moe_intermediate_size", None) or dense) + hidden)
    # One layer is live at a time, but features and recurrent layers' rows stay until the commit.
    row_width = 3 * max(dense, routed) + hidden * (
        8 + 2 * len(needs.feature_layers) + 10 * recurrent_layers
    )
    logit_rows = batch * (1 + needs.max_drafts)
    rows = chunk_size + logit_rows + (batch * MAX_BACKLOG if needs.draft_caches else 0)
    # The target's logits, a processed copy, and the drafter's.
    logits = 3 * logit_rows * vocab_size * item_bytes
    penalty_counts = (batch + 1) * vocab_size * torch.int32.itemsize
    return rows * row_width * max(item_bytes, torch.float32.itemsize) + logits + penalty_counts


def has_own_memory(device: torch.device) -> bool:
    """Whether a cache there takes all its memory at once. A CPU's takes pages as they are used."""
    return device.type == "cuda"


def machine_bytes() -> int:
    """The machine's memory, or its container's if that is less."""
    limits = [path.read_text().strip() for path in CGROUP_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(one) for one in limits if one != "max")])


def free_bytes(device: torch.device) -> int:
    """What this process can still allocate on a GPU."""
    # An engine that was dropped may only be waiting for the collector.
    gc.collect()
    # Of torch's unused bytes, this hands back just those that a large tensor could have.
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free, allowed - torch.cuda.memory_reserved(device))
