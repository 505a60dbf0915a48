"""Compiling a GPU's kernels at start-up, so that no usual request waits for the compiler."""

from itertools import product

import torch

from forerun.engine.runner import Runner
from forerun.host import Phase, Work
from forerun.kernels.upload import upload

# Kernels are chosen by ranges of rows. No range is narrower than this factor.
_ROWS_FACTOR = 4


@torch.no_grad()
def compile_kernels(runner: Runner, prefill_chunk_size: int) -> None:
    """Makes dummy runs at the extremes of a step's shape. No request may have been admitted."""
    speculator = runner.speculator
    needs, slots = speculator.needs, range(speculator.max_batch_size)

    def run(work: list[Work]) -> None:
        # Only the shape decides what compiles. One real row each stays within the reserved page.
        shape = speculator.shape(work, needs.max_depth)
        real = [item._replace(start=0, num_rows=1) for item in shape.work]
        runner.forward(shape, upload(real, runner.target.device))

    decode_rows = sorted({1, 1 + needs.max_drafts})
    for _ in speculator.table.sampling.usual_signatures():
        for batch, rows in product([slots[:1], slots], decode_rows):
            run([Work(slot, Phase.DECODE, 0, rows) for slot in batch])

    # Attention is split only over a long context.
    longest = speculator.max_seq_len - 1
    for rows in decode_rows:
        run([Work(0, Phase.DECODE, max(longest - rows, 0), rows)])
    rows = min(prefill_chunk_size, longest)
    while rows:
        for start in (0, longest - rows):
            run([Work(0, Phase.LAST_CHUNK, start, rows)])
        rows //= _ROWS_FACTOR
