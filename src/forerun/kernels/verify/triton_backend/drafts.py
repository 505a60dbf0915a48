"""The draft sampler."""

import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import Batch, Source, kernel
from forerun.kernels.verify.triton_backend.distribution import draw, settle
from forerun.kernels.verify.triton_backend.requests import arrives_last, open_request
from forerun.kernels.verify.triton_backend.rows import open_rows, summarise


@kernel
def sample_drafts_kernel(
    batch: Batch,
    signature: int,
    draft: Source,
    tokens: tl.tensor,
    noise_stream: int,
    splits: int,
    config: tl.constexpr,
) -> None:
    """Grid (B * splits,). The last program to summarise its split of a row draws from the row."""
    request = open_request(batch, signature, tl.program_id(0) // splits, 0, 0, 0)
    root = tl.cast(0, tl.int32)
    row, _ = open_rows(request, root, root, batch.scratch + request.index * config.unit, config)
    summarise(draft, row, tl.program_id(0) % splits, splits, config)
    if arrives_last(batch.arrivals + request.index, splits):
        token = draw(draft, row, settle(draft, row, False, config), noise_stream, config)
        tl.store(tokens + request.index, tl.maximum(token, 0))
