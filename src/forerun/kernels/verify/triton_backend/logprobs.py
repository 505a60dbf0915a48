"""The log-probabilities of emitted tokens and of the best ones, from the raw logits."""

import triton
import triton.language as tl

from forerun.kernels.verify.triton_backend.arguments import (
    FEATURE_BITS,
    Batch,
    Output,
    Source,
    kernel,
)
from forerun.kernels.verify.triton_backend.noise import BLOCK
from forerun.kernels.verify.triton_backend.requests import arrives_last, open_request
from forerun.kernels.verify.triton_backend.rows import (
    Row,
    load_masses,
    load_tops,
    read_block,
    read_one,
    summarise,
)


@kernel
def logprobs_kernel(
    batch: Batch,
    signature: int,
    raw: Source,
    out: Output,
    logprobs: tl.tensor,
    top_logprobs: tl.tensor,
    top_tokens: tl.tensor,
    num_rows: int,
    width: int,
    max_depth: int,
    splits: int,
    config: tl.constexpr,
) -> None:
    """Grid (B * splits, max_depth + 1). Reads the row that emitted each token."""
    request = open_request(batch, signature, tl.program_id(0) // splits, num_rows, width, max_depth)
    depth, split, count = tl.program_id(1), tl.program_id(0) % splits, signature >> FEATURE_BITS
    first_place = request.index * (width + 1)
    # The stand-in token of a request in error has no probability.
    failed = tl.load(out.error + request.index) != 0
    reported = tl.load(out.lengths + request.index) - tl.where(failed, 1, 0)

    if split == 0:
        columns = tl.arange(0, 32)
        for unused in range(reported + depth, width + 1, max_depth + 1):
            place = first_place + unused
            tl.store(logprobs + place, 0.0)
            tl.store(top_logprobs + place * count + columns, -float("inf"), columns < count)
            tl.store(top_tokens + place * count + columns, -1, columns < count)

    if depth < reported:
        place, number = first_place + depth, request.index * (max_depth + 1) + depth
        unit = batch.scratch + number * config.unit
        summary, log2_e = unit + config.target_summary_at, tl.cast(1.4426950408889634, tl.float32)
        node = tl.load(out.path + place)
        row = Row(request, node, depth, request.first_row + node, log2_e, unit, summary)
        summarise(raw, row, split, splits, config)
        if arrives_last(batch.arrivals + number, splits):
            tops = load_tops(raw, row, config)
            best = tl.max(tops)
            log_total = tl.log(tl.sum(load_masses(raw, row, tops, best, config)))
            own = read_one(raw, row, tl.load(out.tokens + place), config)
            tl.store(logprobs + place, own - best - log_total)
            logit, token = float("inf"), -1
            for column in range(count):
                logit, token, tops = _take_next_best(raw, row, tops, logit, token, config)
                tl.store(top_logprobs + place * count + column, logit - best - log_total)
                tl.store(top_tokens + place * count + column, token)


@triton.jit
def _take_next_best(
    raw: Source,
    row: Row,
    tops: tl.tensor,
    last_logit: tl.tensor,
    last_token: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The logit and token after the last ones taken, and the blocks' best of what is left."""
    block = tl.argmax(tops, 0)
    logits, tokens = read_block(raw, row, block, config), block * BLOCK + tl.arange(0, BLOCK)
    left = (logits < last_logit) | ((logits == last_logit) & (tokens > last_token))
    logits = tl.where(left, logits, -float("inf"))
    logit, lane = tl.max(logits, 0, return_indices=True)
    token = block * BLOCK + lane
    runner_up = tl.max(tl.where(tokens == token, -float("inf"), logits))
    tops = tl.where(tl.arange(0, config.padded_blocks) == block, runner_up, tops)
    return logit, tl.where(logit == -float("inf"), -1, token), tops
