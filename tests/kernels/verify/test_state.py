"""SamplingBatch and TokenCounts."""

import pytest
import torch

from forerun.config.sampling import SamplingParams
from forerun.kernels import backend
from forerun.kernels.verify import Feature, SamplingBatch, TokenCounts
from tests.kernels.verify.support import certain, emitted, run

EVERYTHING = SamplingParams(
    top_k=2, top_p=0.5, min_p=0.1, logit_bias={1: 200}, presence_penalty=1, logprobs=3
)


def test_signature_follows_the_slots_in_use():
    batch = SamplingBatch(3)
    batch.set(0, EVERYTHING)
    batch.set(1, SamplingParams(temperature=0.5, logprobs=1))
    batch.set(2, SamplingParams(temperature=0, top_k=5))
    assert batch.signature == (~Feature(0), 3)
    assert batch.temperature.tolist() == [1, 0.5, 0]
    batch.clear(0)
    assert batch.signature == (Feature.SAMPLING | Feature.LOGPROBS, 1)
    batch.clear(1)
    assert batch.signature == (Feature(0), 0)


def test_options_that_share_a_kernel_share_a_signature(monkeypatch):
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    batch = SamplingBatch(1)
    usual = list(batch.usual_signatures())
    assert batch.signature == (Feature(0), 0)
    seen = set()
    for options in ({"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}):
        batch.set(0, SamplingParams(**options))
        seen.add(batch.signature)
    assert seen == set(usual)
    assert len(usual) == 3


def test_updates_keep_every_address():
    batch = SamplingBatch(2)
    batch.reserve(Feature.BIAS)
    tensors = {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    batch.set(1, EVERYTHING)
    assert {name: getattr(batch, name).data_ptr() for name in addresses} == addresses


def test_a_slot_forgets_its_last_request(device):
    batch = SamplingBatch.from_params([EVERYTHING] * 2, device)
    batch.clear(0)
    out = run(device, certain([[4], [4]]), [[], []], batch, history=TokenCounts(2, 8, device))
    assert emitted(out) == [[4], [1]]


def test_reserved_features_change_no_token(device):
    logits = torch.randn(2, 1, 300, generator=torch.Generator().manual_seed(0))
    params = [SamplingParams(seed=1), SamplingParams(temperature=0)]
    batch, history = SamplingBatch.from_params(params, device), TokenCounts(2, 300, device)
    before = run(device, logits, [[], []], batch)
    batch.reserve(~Feature(0), num_logprobs=2)
    assert emitted(run(device, logits, [[], []], batch, history=history)) == emitted(before)


def test_kernels_flag_what_they_cannot_serve(device):
    if not backend.uses_triton(torch.zeros(1, device=device)):
        pytest.skip("only Triton launches are captured")
    batch = SamplingBatch.from_params([SamplingParams(), SamplingParams(top_k=1)], device)
    # As in a graph that was captured before the second slot was set.
    batch.features = Feature.SAMPLING
    out = run(device, certain([[4]] * 4), [[]] * 4, batch, slots=[0, 1, 2, -1])
    assert out.error.tolist() == [False, True, True, True]


def test_a_launch_without_a_history_reads_none(device):
    if not backend.uses_triton(torch.zeros(1, device=device)):
        pytest.skip("only Triton launches are captured")
    params = [SamplingParams(logit_bias={1: 200})] * 300 + [SamplingParams(presence_penalty=1)]
    batch = SamplingBatch.from_params(params, device)
    batch.features &= ~Feature.PENALTIES
    out = run(device, certain([[4]] * 2, vocab=600), [[]] * 2, batch, slots=[0, 300])
    assert (emitted(out), out.error.tolist()) == ([[1], [0]], [False, True])


def test_no_seed_means_a_fresh_one():
    batch = SamplingBatch.from_params([SamplingParams()] * 8)
    assert len(run("cpu", torch.zeros(8, 1, 50_000), [[]] * 8, batch).tokens.unique()) > 4


@pytest.mark.parametrize("slot", [-1, 2])
def test_a_slot_must_exist(slot):
    with pytest.raises(IndexError, match="outside this batch's 2 slots"):
        SamplingBatch(2).set(slot, SamplingParams())


def test_staged_counts_change_nothing_until_written(native_device):
    history = TokenCounts.from_tokens(
        [[0, 0], [1]], [[0, 2, 2], []], vocab_size=4, device=native_device
    )
    before = [[3, 0, 4, 0], [0, 1, 0, 0]]
    step = ([1, 0, 0], [[3, 3, -1], [1, 2, 3], [0, 0, 0]], [2, 1, 0])
    write = history.stage(*(torch.tensor(values, device=native_device) for values in step))
    assert history.counts.tolist() == before
    with torch.profiler.profile(profile_memory=True) as profile:
        write()
    assert history.counts.tolist() == [[3, 2, 4, 0], [0, 1, 0, 4]]
    assert not any(
        event.cpu_memory_usage or event.device_memory_usage for event in profile.events()
    )


def test_history_refuses_a_foreign_token():
    with pytest.raises(ValueError, match="token id 4 is outside"):
        TokenCounts(1, 4).reset(0, [0, 4])
