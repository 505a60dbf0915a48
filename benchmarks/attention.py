"""Paged attention beside FlexAttention and SDPA, at Qwen3-8B's head shapes in bfloat16.

    python -m benchmarks.attention {gpu,rehearse} [--flex]

Ours reads shuffled pages, and packs its tree mask inside the timed call. The peers get their best
case: dense, contiguous KV and a mask that is built beforehand. Each call is timed in a CUDA graph
with a cold L2. `rehearse` runs tiny shapes, and times nothing unless there is a GPU.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.results import Results, add_out_option
from benchmarks.verify.contenders import attempt
from benchmarks.verify.timing import time_in_graph
from forerun.kernels.attention import AttentionKind, PagedPlan, paged_attention
from forerun.kernels.layout import RowLayout, TreeMask
from forerun.kernels.tree import tree_ancestors

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
TREE_WIDTH = 4
TOLERANCE = 0.05
OURS = "forerun"

Call = Callable[[], Tensor]
"""Returns [B, rows, heads, head size]."""


@dataclasses.dataclass(frozen=True)
class Case:
    """Each request has `cells` cells, a whole number of pages. The last `rows` of them are new."""

    phase: str
    batch: int
    rows: int
    cells: int


GPU_CASES = [
    *(
        Case(phase, batch, rows, cells)
        for phase, rows in [("decode", 1), ("tree", 32)]
        for cells in (1024, 16_384)
        for batch in (1, 8, 128)
    ),
    *(Case("prefill", 1, rows, rows) for rows in (512, 4096)),
]
TINY_CASES = [Case("decode", 2, 1, 128), Case("tree", 2, 8, 128), Case("prefill", 1, 128, 128)]


class Inputs:
    """One case's tensors, densely laid out, and each contender's call on them."""

    def __init__(self, case: Case, device: str) -> None:
        torch.manual_seed(0)
        self.case, self.device = case, device
        randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.queries = randn(case.batch, case.rows, HEADS, HEAD_SIZE)
        self.keys, self.values = randn(2, case.batch, KV_HEADS, case.cells, HEAD_SIZE)
        slots = torch.arange(case.batch, device=device)
        starts, tree = torch.full_like(slots, case.cells - case.rows), None
        rows = torch.arange(case.rows, device=device)
        if case.phase == "tree":
            parents = ((rows - 1) // TREE_WIDTH).expand(case.batch, -1)
            tree = TreeMask(starts, tree_ancestors(parents, case.rows).flatten(0, 1))
        self.layout = RowLayout.uniform(slots, starts, case.rows, tree)
        self.visible = self.layout.visible(rows, case.cells)  # the same for every request

    def ours(self) -> Call:
        batch, cells = self.case.batch, self.case.cells
        pages = torch.randperm(batch * cells // PAGE_SIZE, device=self.device)
        pool = self.keys.new_zeros(len(pages), PAGE_SIZE, KV_HEADS, 2 * HEAD_SIZE)
        dense = torch.cat([self.keys, self.values], dim=-1).transpose(1, 2)
        pool[pages] = dense.reshape(-1, *pool.shape[1:])
        queries, kind = self.queries.flatten(0, 1), AttentionKind(HEAD_SIZE**-0.5)

        def call() -> Tensor:
            plan = PagedPlan(self.layout, pages.view(batch, -1), PAGE_SIZE, (cells,) * batch)
            return paged_attention(queries, pool, plan, kind).view_as(self.queries)

        return call

    def flex(self) -> Call:
        visible, attend = self.visible, flex_attention
        is_tree, start = self.case.phase == "tree", self.case.cells - self.case.rows

        def allows(request: Tensor, head: Tensor, row: Tensor, cell: Tensor) -> Tensor:
            return visible[row, cell] if is_tree else cell <= start + row

        mask = create_block_mask(allows, None, None, *visible.shape, device=self.device)
        if self.device == "cuda":
            torch.compiler.reset()  # or the later shapes would pass the limit on recompiling
            attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        arguments = (self.queries.transpose(1, 2).contiguous(), self.keys, self.values)
        return lambda: attend(*arguments, block_mask=mask, enable_gqa=True).transpose(1, 2)

    def sdpa(self) -> Call:
        queries = self.queries.transpose(1, 2).contiguous()
        shape = queries.shape
        options: dict[str, Any] = {"is_causal": self.case.phase == "prefill", "enable_gqa": True}
        if self.case.phase == "tree":
            # Not every fused kernel takes a mask with grouped heads, so fold those into the rows.
            queries = queries.view(self.case.batch, KV_HEADS, -1, HEAD_SIZE)
            bias = torch.where(self.visible, 0.0, -torch.inf).to(queries.dtype)
            options = {"attn_mask": bias.repeat(HEADS // KV_HEADS, 1)}
        attend = functools.partial(F.scaled_dot_product_attention, queries, self.keys, self.values)
        return lambda: attend(**options).unflatten(2, (-1, shape[2])).flatten(1, 2).transpose(1, 2)

    def expected(self) -> Tensor:
        """[rows, heads, head size], the last request's result in float32."""
        keys, values = (
            each[-1].float().repeat_interleave(HEADS // KV_HEADS, dim=0)
            for each in (self.keys, self.values)
        )
        scores = self.queries[-1].float().transpose(0, 1) @ keys.mT * HEAD_SIZE**-0.5
        return (scores.masked_fill(~self.visible, -torch.inf).softmax(-1) @ values).transpose(0, 1)


def measure(case: Case, device: str, flex: bool) -> dict[str, Any]:
    """A contender is timed only if it is right. Bandwidth counts each tensor's bytes once."""
    inputs = Inputs(case, device)
    expected = inputs.expected()
    size = inputs.keys.nbytes + inputs.values.nbytes + 2 * inputs.queries.nbytes

    def run(prepare: Callable[[], Call]) -> dict[str, Any]:
        call = prepare()
        error = ((call()[-1] - expected).abs().max() / expected.abs().max()).item()
        if not error < TOLERANCE:
            raise ValueError(f"differs from float32 attention by {error} of its largest value")
        if device != "cuda":
            return {"relative_error": error}
        microseconds = time_in_graph(call)["graph_us"]
        return {
            "relative_error": error,
            "graph_us": microseconds,
            "gb_per_s": size / microseconds / 1e3,
        }

    contenders = {OURS: inputs.ours, "sdpa": inputs.sdpa} | ({"flex": inputs.flex} if flex else {})
    results = {name: attempt(functools.partial(run, each)) for name, each in contenders.items()}
    return {**dataclasses.asdict(case), "bytes": size, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention")
    parser.add_argument("command", choices=["gpu", "rehearse"])
    parser.add_argument("--flex", action="store_true", help="which compiles for every case")
    add_out_option(parser)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    is_rehearsal = options.command == "rehearse"
    if not is_rehearsal and device != "cuda":
        parser.error("there is no CUDA device; `rehearse` runs without one")

    results = Results(options.out, "attention-rehearsal" if is_rehearsal else "attention", device)
    cases = TINY_CASES if is_rehearsal else GPU_CASES
    records = [results.add(measure(case, device, options.flex)) for case in cases]
    for case, record in zip(cases, records, strict=True):
        timed = {name: one for name, one in record["results"].items() if "graph_us" in one}
        print(case, *(f"{name}: {one['graph_us']:.1f} us" for name, one in timed.items()))
    if any("error" in record["results"][OURS] for record in records):
        raise SystemExit(f"{OURS} failed in some cases: see {results.path}")


if __name__ == "__main__":
    main()
