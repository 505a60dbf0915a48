"""Every kernel builds for an H100, at real sizes, with wide loads and no spills."""

import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels.verify import (
    DraftVocab,
    RelaxedAcceptance,
    SamplingBatch,
    TokenCounts,
    sample_drafts,
    verify,
)
from tests.kernels import sm90
from tests.kernels.launches import check_compiles_once

VOCAB = 151_936
GREEDY = {"temperature": 0}
TRUNCATED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
EDITED = {"repetition_penalty": 1.1, "logit_bias": {3: 1.0}, "logprobs": 5}


def rows(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_verify(batch, drafts, options, method="match", tree=False, **keywords):
    params = SamplingBatch.from_params([SamplingParams(**options)] * 256)
    tokens, positions = rows(batch, drafts, dtype=torch.int32), rows(batch, dtype=torch.int64)
    draft_logits = None if method == "match" else rows(batch, drafts, VOCAB)
    logits = rows(batch, drafts + 1, VOCAB)
    parents = tokens if tree else None
    verify(logits, tokens, params, positions, parents, draft_logits, method, **keywords)


def launch_every_option(batch):
    indices = rows(batch, 255, dtype=torch.int64)
    verify(
        rows(batch, VOCAB, dtype=torch.float16),
        indices,
        SamplingBatch.from_params([SamplingParams(**TRUNCATED, **EDITED)]),
        indices[:, 0],
        indices,
        slots=rows(batch, dtype=torch.int32),
        offsets=rows(batch + 1, dtype=torch.int32),
        history=TokenCounts(1, VOCAB),
        bitmask=rows(batch, VOCAB // 32, dtype=torch.int32),
        relaxed=RelaxedAcceptance(10, 0.6, 1, 2),
        thinking=rows(batch, dtype=torch.bool),
    )


def launch_sampler(options, mapped):
    params = SamplingBatch.from_params([SamplingParams(**options)])
    vocab = DraftVocab(torch.arange(32_000) * 2, VOCAB) if mapped else None
    sample_drafts(rows(1, 32_000), params, rows(1, dtype=torch.int32), draft_vocab=vocab)


@pytest.mark.parametrize(
    ("arguments", "kernels"),
    [
        ((1, 3, GREEDY), ["verify_parallel_kernel"]),
        ((1, 1, {}, "rejection"), ["verify_parallel_kernel"]),
        ((1, 63, TRUNCATED, "match", True), ["verify_parallel_kernel"]),
        ((64, 63, {}, "match", True), ["verify_serial_kernel"]),
        ((256, 7, {}, "rejection"), ["verify_serial_kernel"]),
        ((64, 7, {"temperature": 0.7}), ["verify_parallel_kernel"]),
        ((8, 7, {}, "block"), ["block_ratios_kernel", "block_accept_kernel"]),
    ],
    ids=["greedy", "rejection", "truncated-tree", "lazy-tree", "lazy-chain", "sampled", "block"],
)
def test_verify(arguments, kernels):
    launches = sm90.check(launch_verify, *arguments)
    assert [launch.name for launch in launches] == kernels
    for launch in launches:
        assert "cp.async.cg" in launch.ptx, "the row is not streamed by 16-byte copies"


def test_one_request_fills_the_gpu():
    (launch,) = sm90.check(launch_verify, 1, 7, GREEDY)
    assert launch.grid[0] * launch.grid[1] >= 132


def test_batch_size_and_draft_count_compile_nothing_new():
    check_compiles_once(launch_verify, (2, 3, GREEDY), (5, 1, GREEDY), (33, 16, GREEDY))


def test_forced_acceptance():
    sm90.check(launch_verify, 8, 3, GREEDY, forced_acceptance=1.5)


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ((launch_every_option, 2), 2),
        ((launch_verify, 256, 7, TRUNCATED, "rejection"), 1),
        ((launch_verify, 8, 7, TRUNCATED, "block"), 2),
    ],
    ids=["every-option", "truncated-rejection", "truncated-block"],
)
def test_the_largest_kernels_spill_little(case, count):
    # They trade a few spilled words for a second program on each multiprocessor.
    launches = sm90.compile_launches(*case)
    assert len(launches) == count
    assert all(launch.spilled_bytes <= 128 for launch in launches), launches


@pytest.mark.parametrize(("options", "mapped"), [(GREEDY, False), (TRUNCATED, True)])
def test_sample_drafts(options, mapped):
    assert len(sm90.check(launch_sampler, options, mapped)) == 1
