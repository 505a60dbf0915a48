"""The graph path's buckets, padding and static buffers. The CPU replays recorded operations."""

import itertools

import pytest
import torch

from forerun import SamplingParams
from forerun.host import DraftPlan, DraftScheduler, Phase, Work
from forerun.host.graphs import StepGraphs
from forerun.kernels import backend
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


def test_a_gpus_buckets_ignore_the_context_and_a_binding_budget_fills_one(monkeypatch):
    llm = tiny_llm("tree", max_batch_size=32, max_seq_len=96)
    speculator, needs = llm.core.speculator, llm.core.speculator.needs
    config = llm.worker.config.model_copy(update={"adaptive_draft_len": True})
    speculator.draft_scheduler = scheduler = DraftScheduler(
        config, needs, lambda batch, drafts, depth: max(batch + drafts, 90), for_graphs=True
    )
    llm.generate(random_prompts([4] * 20), SamplingParams(max_tokens=4, seed=0))
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    monkeypatch.setattr("forerun.host.graphs.MIN_CONTEXT", 1)
    graphs, buckets = StepGraphs(speculator.table, None, None), set()
    scheduler.plan(32)
    for batch in range(25, 33):
        work = [Work(slot, Phase.DECODE, batch * 2, 1 + needs.max_drafts) for slot in range(batch)]
        buckets.add(graphs.bucket(speculator.shape(work, *scheduler.plan(batch))))
    assert {len(bucket.work) + bucket.num_drafts for bucket in buckets} <= {64, 96, 128}
    assert len({bucket.work for bucket in buckets}) == 1
