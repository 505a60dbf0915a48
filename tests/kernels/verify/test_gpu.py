"""What only a GPU can show: graph replay, and programs that really run at once."""

import pytest
import torch

from benchmarks.verify.cases import Case, make_inputs
from forerun.config.sampling import SamplingParams
from forerun.kernels.verify import Feature, SamplingBatch, TokenCounts, sample_drafts, verify
from tests.kernels.launches import capture
from tests.kernels.verify.support import sampling_batch

pytestmark = pytest.mark.gpu

VOCAB = 32_000


@pytest.mark.parametrize("method", ["match", "rejection", "block"])
def test_replay_sees_new_inputs_and_options(method):
    torch.manual_seed(0)
    logits = torch.randn(4, 4, VOCAB, device="cuda", dtype=torch.bfloat16)
    positions = torch.arange(4, device="cuda")
    params, history = SamplingBatch(4, "cuda"), TokenCounts(4, VOCAB, "cuda")
    params.reserve(~Feature(0), num_logprobs=2)

    def step():
        q = logits[:, :3] * 0.9
        drafts = [sample_drafts(q[:, j], params, positions + j, method, depth=j) for j in range(3)]
        return verify(
            logits, torch.stack(drafts, 1), params, positions, None, q, method, history=history
        )

    graph, replayed = capture(step)
    options = [
        {"top_k": 20},
        {"top_p": 0.8, "logprobs": 2},
        {"logit_bias": {5: 9}},
        {"presence_penalty": 1},
    ]
    for slot, chosen in enumerate(options):
        params.set(slot, SamplingParams(seed=slot, **chosen))
        logits.normal_(std=4)
        positions += 4
        graph.replay()
        torch.testing.assert_close(vars(replayed), vars(step()), rtol=0, atol=0)
        assert not replayed.error.any()


def test_replay_flags_an_option_that_it_was_captured_without():
    params = sampling_batch("cuda", 2)
    logits, indices = (
        torch.zeros(2, 2, VOCAB, device="cuda"),
        torch.zeros(2, 1, device="cuda").int(),
    )
    graph, out = capture(lambda: verify(logits, indices, params, indices[:, 0]))
    params.set(1, SamplingParams(top_p=0.5))
    graph.replay()
    assert out.error.tolist() == [False, True]


@pytest.mark.parametrize("batch", [1, 64, 256])
@pytest.mark.parametrize(
    ("shape", "sampling", "method"),
    [
        ("chain-7", "greedy", "match"),
        ("chain-7", "top-p", "rejection"),
        ("chain-7", "temperature", "block"),
        ("tree-32", "top-k-p", "match"),
    ],
)
def test_full_size_calls_repeat_and_agree_with_the_cpu(batch, shape, sampling, method):
    case = Case(151_936, batch, shape, sampling, method, 0.8)
    inputs = make_inputs(case, "cuda")
    parents = inputs.drafts.new_tensor([inputs.parents] * batch) if case.is_tree else None
    tensors = [inputs.logits, inputs.drafts, inputs.positions, parents, inputs.draft_logits]

    def tokens(params, logits, drafts, *others):
        return verify(logits, drafts, params, *others, method, max_depth=inputs.depth).tokens

    first = tokens(inputs.params, *tensors)
    for _ in range(200):
        assert torch.equal(tokens(inputs.params, *tensors), first)
    assert not inputs.params.arrivals.any()

    few = min(batch, 16)
    params = sampling_batch("cpu", few, **case.params.model_dump(exclude={"seed"}))
    on_cpu = [tensor if tensor is None else tensor[:few].cpu() for tensor in tensors]
    assert torch.equal(tokens(params, *on_cpu), first[:few].cpu())
