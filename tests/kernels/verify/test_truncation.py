"""The cut-offs are exact on awkward rows: flat ones, ties, and more survivors than registers."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels import backend
from forerun.kernels.verify import SamplingBatch, VerifyOutput
from forerun.kernels.verify.torch_backend.distribution import Options, weigh
from forerun.kernels.verify.torch_backend.truncation import best_logits
from tests.kernels.verify import oracle
from tests.kernels.verify.support import emitted, run

VOCAB = 20_001


def make_row(kind):
    row = torch.randn(VOCAB, generator=torch.Generator().manual_seed(1))
    match kind:
        case "peaked":
            row[::1500] += torch.linspace(4, 12, 14)
        case "heavy-tailed":
            row = 12 - 1.2 * (row.argsort() + 1).log()
        case "one-block":
            row[:200] = row[:200] * 2 + 8
        case "nearly-flat":
            row = row * 0.01
        case "flat":
            row = torch.full_like(row, -3)
        case "signed-zeros":
            row = -(row * 0.6).round().abs() * 9
            row[::2] += 0.0
        case "mostly-masked":
            row = row.where(row > 3.3, -math.inf)
        case "extreme":
            row = row.where(row > 2, -60_000)
    return row


KINDS = ["peaked", "heavy-tailed", "one-block", "nearly-flat", "flat", "signed-zeros"]
KINDS += ["mostly-masked", "extreme"]
OPTIONS = [
    {"top_k": 50},
    {"top_p": 0.9, "temperature": 0.8},
    {"top_k": 3000, "top_p": 0.6},
    {"top_k": 9, "top_p": 0.95, "min_p": 0.2},
]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, torch.bfloat16) for kind in KINDS]
    + [
        ("nearly-flat", torch.float32),
        ("heavy-tailed", torch.float32),
        ("one-block", torch.float16),
    ],
    ids=str,
)
def test_cut_off_is_exact(device, kind, dtype):
    row = make_row(kind).to(dtype)
    exact = row.double().numpy()
    params = [SamplingParams(seed=seed, **options) for seed, options in enumerate(OPTIONS)]
    batch = SamplingBatch.from_params(params, device)
    expected = [oracle.distribution(exact, request) for request in params]

    for kept, p in zip(survivors(row.to(device), batch), expected, strict=True):
        np.testing.assert_array_equal(kept, p > 0)
    out = run(device, row.expand(len(params), 1, -1), [[]] * len(params), batch)
    assert emitted(out) == [[oracle.draw(p, r, 0)] for p, r in zip(expected, params, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_best_logits_finds_the_leaders_from_a_few_groups(kind):
    rows = make_row(kind).bfloat16().float()[None]
    assert torch.equal(best_logits(rows, 50), rows.sort(descending=True).values[:, :50])


def survivors(row, batch):
    """[slots, V]: the tokens that each slot can draw, from the back end's own workings."""
    rows = row.expand(batch.num_slots, -1)
    if not backend.uses_triton(row):
        return (weigh(rows, Options.of(batch, slice(None)))[0] > 0).numpy()
    # The first launch of block verification leaves each row's cut-off in its scratch memory.
    scratch, empty = [], torch.empty
    drafts, out = [[-1]] * len(rows), VerifyOutput.empty(len(rows), 1, batch)
    with mock.patch.object(
        torch, "empty", lambda *a, **k: scratch.append(empty(*a, **k)) or scratch[0]
    ):
        keywords = {"draft_logits": rows[:, None, :1], "method": "block", "out": out}
        run(row.device, rows, drafts, batch, offsets=list(range(len(rows) + 1)), **keywords)
    cuts = scratch[0].view(len(rows), -1)[:, 1:2]
    return (rows.float() >= cuts).cpu().numpy()


@pytest.mark.parametrize("temperature", [1e-45, 1e-6, 1e6, 1e300])
def test_extreme_temperatures(device, temperature):
    options = {"temperature": temperature, "top_k": 2, "top_p": 1e-60}
    out = run(device, [[[-math.inf, 30.0, 31.0, 2.0]]], [[]], options)
    assert (emitted(out), out.error.tolist()) == ([[2]], [False])
