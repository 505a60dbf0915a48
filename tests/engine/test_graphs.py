"""The graph path's buckets, padding and static buffers. The CPU replays recorded operations."""

import itertools

import pytest
import torch

from forerun import SamplingParams
from forerun.host import DraftPlan, Phase, Work
from forerun.testing.probes import capture_on_cpu
from tests.models import CONFIGS, random_prompts, scheduled_work, tiny_llm, tiny_model, token_ids

PROMPTS = random_prompts([3, 20, 9, 1, 14])
PARAMS = [
    SamplingParams(temperature=0.3 * seed, seed=seed, max_tokens=36 - 4 * seed, logprobs=1)
    for seed in range(5)
]


def graphed_llm(worker, device, model=None, **options):
    on_gpu = device.type == "cuda"
    model = model or tiny_model("gemma3_text", torch.float32)
    llm = tiny_llm(worker, model, device=device, cuda_graphs=on_gpu, max_seq_len=48, **options)
    if not on_gpu:
        llm.core.runner.use_graphs(capture_on_cpu)
    return llm


@pytest.mark.parametrize("worker", [None, *CONFIGS])
def test_replayed_steps_give_what_eager_ones_do(worker, native_device):
    graphed, eager = graphed_llm(worker, native_device), graphed_llm(worker, native_device)
    eager.core.runner.graphs = None
    # A step that ran ahead would share its budget with requests that have just ended.
    graphed.core.scheduler.reserve_ahead = lambda *arguments: False
    results = []
    for llm in (graphed, eager):
        plans = itertools.cycle([(3, None)] * 4 + [(2, 6)] * 3 + [(0, 0)] * 4)
        llm.core.speculator.draft_scheduler.plan = lambda batch, plans=plans: DraftPlan(
            *next(plans)
        )
        results.append(llm.generate(PROMPTS, PARAMS))
    assert len(graphed.core.runner.graphs) >= 3
    assert token_ids(results[0]) == token_ids(results[1])
    assert [result.stats for result in results[0]] == [result.stats for result in results[1]]


def test_padding_leaves_an_unscheduled_request_untouched(native_device):
    llm = graphed_llm("dspark", native_device)
    for prompt in [*PROMPTS, PROMPTS[0]]:
        llm.submit(prompt, PARAMS[0])
    llm.step()
    table, cache = llm.core.table, llm.core.runner.attention.cache
    work = [work for work in scheduled_work(llm) if work.slot != 0]
    cells = cache.page_table[0, 0] * 16 + torch.arange(3, device=native_device)

    def state():
        pools = [pool[cells] for pool in cache._layers.values()]
        return [tensor.tolist() for tensor in pools + [one[0] for one in table.buffers.values()]]

    before = state()
    with torch.no_grad():
        for _ in range(3):
            output = llm.core.runner.graphs.run(llm.core.speculator.shape(work, 3, None))
    assert output.new_tokens_lens.tolist()[5:] == [0]
    assert state() == before
    with pytest.raises(ValueError, match="padding"):
        llm.core.speculator.shape([Work(0, Phase.PADDING, 0, 1)], 3, None)
