"""A call that can't be honoured raises before any launch, and names the cause."""

import dataclasses
import math

import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels import backend
from forerun.kernels.verify import (
    DraftVocab,
    RelaxedAcceptance,
    TokenCounts,
    VerifyOutput,
    sample_drafts,
    verify,
)
from tests.kernels.verify.support import sampling_batch

RELAXED = RelaxedAcceptance(2, 0.1, 0, 1)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def buffers(**changes):
    return dataclasses.replace(VerifyOutput.empty(2, 3, sampling_batch("cpu")), **changes)


@pytest.fixture(autouse=True)
def no_launch(monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda *_: pytest.fail("reached a back end"))


DENSE = {"draft_logits": torch.zeros(2, 3, 8), "method": "rejection"}
THINKING = {"relaxed": RELAXED, "thinking": ints(2).bool()}
BAD_VERIFY = [
    ({"target_logits": torch.zeros(2, 3, 8)}, r"target_logits must have shape \[2, 4, any\]"),
    ({"target_logits": torch.zeros(8, 8)}, "target_logits must have shape"),
    ({"target_logits": ints(2, 4, 8)}, "target_logits must be torch.bfloat16"),
    ({"target_logits": torch.zeros(2, 4, 0)}, "empty vocabulary"),
    ({"target_logits": torch.zeros(2, 4, 16)[..., ::2]}, "stride 1 along the vocabulary"),
    ({"target_logits": torch.zeros(2, 4, 8, device="meta")}, "is on meta, but params is on cpu"),
    ({"target_logits": torch.zeros(1, 8), "offsets": ints(3)}, "1 rows for 2 requests"),
    ({"target_logits": torch.zeros(8, 8), "offsets": ints(2)}, r"offsets must have shape \[3\]"),
    ({"draft_tokens": torch.zeros(2, 3)}, "draft_tokens must be torch.int32"),
    ({"draft_tokens": [[0] * 3] * 2}, "draft_tokens must be a tensor"),
    ({"draft_tokens": ints(2, 257)}, "at most 256 drafts"),
    ({"params": [SamplingParams()] * 2}, "SamplingBatch.from_params"),
    ({"params": sampling_batch("cpu", 1)}, "1 slots for 2 requests"),
    ({"params": sampling_batch("cpu", 2, presence_penalty=1)}, "needs history"),
    ({"params": sampling_batch("cpu", 2, logit_bias={8: 1})}, "logit_bias names token 8"),
    ({"positions": ints(3)}, "positions must have shape"),
    ({"slots": ints(1)}, "slots must have shape"),
    ({"parents": ints(2, 4)}, "parents must have shape"),
    ({"method": "typical"}, "method must be one of"),
    ({"history": TokenCounts(2, 9)}, "history must have shape"),
    ({"bitmask": ints(2, 4, 2)}, "bitmask must have shape"),
    ({"bitmask": ints(2, 4, 1).long()}, "bitmask must be torch.int32"),
    (DENSE | {"draft_logits": torch.zeros(2, 4, 8)}, "draft_logits must have shape"),
    (DENSE | {"draft_logits": torch.zeros(1, 3, 8)}, "draft_logits must have shape"),
    (DENSE | {"draft_logits": torch.zeros(2, 3, 0)}, "empty vocabulary"),
    (DENSE | {"draft_vocab": DraftVocab([0, 1], 9)}, "for a vocabulary of 9"),
    (DENSE | {"draft_vocab": DraftVocab(range(9), 9)}, "8 columns, but draft_vocab has 9"),
    (DENSE | {"parents": ints(2, 3)}, "biased on a pruned tree"),
    ({"parents": ints(2, 3), "method": "block"}, "verifies chains"),
    (DENSE | THINKING, "relaxed acceptance can't be combined"),
    (THINKING | {"forced_acceptance": 1}, "can't be combined with forced_acceptance"),
    ({"relaxed": RELAXED}, "given together"),
    (THINKING | {"thinking": ints(2)}, "thinking must be torch.bool"),
    ({"forced_acceptance": -1}, "forced_acceptance must be"),
    ({"forced_acceptance": math.nan}, "forced_acceptance must be"),
    ({"max_depth": -1}, "max_depth must be"),
    ({"out": buffers(tokens=ints(2, 3))}, "out.tokens must have shape"),
    ({"out": buffers(lengths=ints(2).long())}, "out.lengths must be torch.int32"),
    ({"out": buffers(path=ints(4, 2).T)}, "out.path must be contiguous"),
    ({"out": buffers(logprobs=torch.zeros(2, 4))}, "out.logprobs must be None"),
    ({"out": buffers(), "params": sampling_batch("cpu", 2, logprobs=0)}, "out.logprobs must be a"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_VERIFY, ids=[case[1] for case in BAD_VERIFY])
def test_verify(changes, message):
    good = {
        "target_logits": torch.zeros(2, 4, 8),
        "draft_tokens": ints(2, 3),
        "params": sampling_batch("cpu", 2),
        "positions": ints(2),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        verify(**good | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"draft_logits": torch.zeros(1, 1, 8)}, "draft_logits must have shape"),
        ({"method": "block"}, "needs depth="),
        ({"depth": -1}, "depth must be in"),
        ({"draft_vocab": DraftVocab(range(9), 9)}, "8 columns"),
    ],
)
def test_sample_drafts(changes, message):
    good = {
        "draft_logits": torch.zeros(1, 8),
        "params": sampling_batch("cpu"),
        "positions": ints(1),
    }
    with pytest.raises(ValueError, match=message):
        sample_drafts(**good | changes)


@pytest.mark.parametrize("ids", [[], [1, 1], [2, 1], [-1, 0], [0, 8], [0.5], [[0]]], ids=str)
def test_draft_vocab(ids):
    with pytest.raises(ValueError, match="target_ids must"):
        DraftVocab(ids, 8)


@pytest.mark.parametrize("fields", [(0, 0.1, 0, 1), (1, -0.1, 0, 1), (1, 0.1, 2, 2)])
def test_relaxed_acceptance(fields):
    with pytest.raises(ValueError, match="needs"):
        RelaxedAcceptance(*fields)
