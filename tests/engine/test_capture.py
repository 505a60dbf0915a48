"""Whether an engine replays graphs, and what it says if it can't. The CPU emulates a GPU's part."""

import warnings

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.engine import capture
from forerun.host import Phase, Work
from forerun.testing.probes import capture_on_cpu, no_read_back
from forerun.workers import PlainWorker
from tests.models import CONFIGS, random_prompts, tiny_llm, tiny_model, token_ids

PROMPTS = random_prompts([3, 18])
PARAMS = SamplingParams(temperature=0.7, seed=1, max_tokens=8)
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.fixture
def graph_device(native_device, monkeypatch):
    if native_device.type == "cpu":
        support = capture.GraphSupport(capture_on_cpu, no_read_back)
        monkeypatch.setattr(capture, "graph_support", lambda device: support)
    return native_device


def small(worker, device, model=None, **options):
    model = model or tiny_model(dtype=torch.float32)
    return tiny_llm(worker, model, device=device, max_batch_size=2, max_seq_len=48, **options)


class ReadsLargeBatches(PlainWorker):
    def _forward_impl(self, input_ids, *others):
        if len(input_ids) > 1:
            input_ids.tolist()
        return super()._forward_impl(input_ids, *others)


@pytest.mark.parametrize("worker", [None, *CONFIGS])
def test_graphs_are_the_default_and_the_check_leaves_no_trace(worker, graph_device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*CUDA graphs")
        graphed = small(worker, graph_device)
    eager = small(worker, graph_device, cuda_graphs=False)
    assert (len(graphed.core.runner.graphs), eager.core.runner.graphs) == (2 * 3, None)
    ours, theirs = (llm.generate(PROMPTS, PARAMS) for llm in (graphed, eager))
    assert token_ids(ours) == token_ids(theirs)
    assert [one.stats for one in ours] == [one.stats for one in theirs]


def test_a_model_that_reads_back_runs_eagerly_with_one_warning(graph_device):
    model = tiny_model(dtype=torch.float32, rope_parameters=DYNAMIC_ROPE)
    with pytest.warns(UserWarning, match="can't be captured.*dynamic_frequency_update") as caught:
        llm = small("ngram", graph_device, model)
    assert (len(caught), llm.core.runner.graphs) == (1, None)
    expected = small(None, graph_device, model, cuda_graphs=False).generate(PROMPTS, PARAMS)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == token_ids(expected)


def test_asking_for_graphs_raises_with_the_place_that_waits(graph_device):
    with pytest.raises(ValueError, match=r"can't be captured.*_forward_impl.*test_capture\.py"):
        LLM(
            tiny_model(dtype=torch.float32),
            ReadsLargeBatches(),
            device=graph_device,
            cuda_graphs=True,
        )
    if graph_device.type == "cuda":
        assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize("worker", [None, "tree"])
def test_small_steps_keep_their_graphs_if_only_large_ones_wait(worker, graph_device):
    model, passes = tiny_model(dtype=torch.float32), []
    most_rows = 9 if worker else 1

    def wait_if_large(module, inputs):
        if inputs[0].numel() > most_rows:
            inputs[0].tolist()

    model.get_input_embeddings().register_forward_pre_hook(wait_if_large)
    with pytest.warns(UserWarning, match="larger decode steps can't be captured.*wait_if_large"):
        llm = small(worker, graph_device, model)
    params = [PARAMS, PARAMS.model_copy(update={"max_tokens": 24})]
    expected = small(worker, graph_device, model, cuda_graphs=False).generate(PROMPTS, params)
    llm.worker.register_forward_pre_hook(lambda worker, inputs: passes.append(len(inputs[0])))
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(expected)
    # Both requests together ran eagerly, and the one that was left ran no Python.
    assert len(passes) > 1
    assert min(passes) > most_rows


def test_usual_requests_capture_nothing_and_graphs_keep_no_large_output(graph_device, no_grad):
    llm = small("dspark", graph_device, config={"use_rejection_sampling": True})
    runner, speculator = llm.core.runner, llm.core.speculator
    captured, depth = len(runner.graphs), speculator.needs.max_depth
    work = [Work(slot, Phase.DECODE, 0, 1 + depth) for slot in range(2)]
    one, two = (runner.execute(speculator.shape(work[:batch], depth)) for batch in (1, 2))
    assert speculator.table.draft_logits is not None
    assert (one.next_drafts.logits, two.next_drafts.logits) == (None, None)
    assert one.hidden_states.data_ptr() == two.hidden_states.data_ptr()
    for temperature in (0, 0.7):
        llm.generate(PROMPTS, SamplingParams(temperature=temperature, max_tokens=8))
    assert len(runner.graphs) == captured


def test_a_failure_that_has_nothing_to_do_with_graphs_is_raised(graph_device):
    class Broken(PlainWorker):
        def _forward_impl(self, *arguments):
            raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        LLM(tiny_model(dtype=torch.float32), Broken(), device=graph_device)


def test_a_cpu_has_no_graphs():
    assert LLM(tiny_model()).core.runner.graphs is None
    with pytest.raises(ValueError, match="needs a CUDA device"):
        LLM(tiny_model(), cuda_graphs=True)


def test_a_warm_shape_runs_no_python(graph_device, no_grad):
    llm, calls = small("eagle", graph_device, config={"use_rejection_sampling": True}), []
    llm.worker.register_forward_pre_hook(lambda *arguments: calls.append(1))
    shape = llm.core.speculator.shape([Work(slot, Phase.DECODE, 5, 3) for slot in range(2)], 2, 3)
    llm.core.runner.warm_up(shape)
    assert len(calls) == 2
    assert llm.core.runner.execute(shape).new_tokens_lens.min() >= 1
    assert len(calls) == 2


def test_graphs_follow_options_that_only_change_a_size(graph_device):
    graphed, eager = small(None, graph_device), small(None, graph_device, cuda_graphs=False)
    for count in (2, 30):
        bias = dict.fromkeys(range(count), -5.0)
        params = SamplingParams(temperature=3, seed=0, max_tokens=8, top_k=count, logit_bias=bias)
        ours, theirs = (llm.generate(PROMPTS, params) for llm in (graphed, eager))
        assert token_ids(ours) == token_ids(theirs)


def test_a_graph_from_inference_mode_replays_outside_it(graph_device):
    llm = small(None, graph_device)
    with torch.inference_mode():
        inside = llm.generate(PROMPTS, PARAMS)
    assert token_ids(llm.generate(PROMPTS, PARAMS)) == token_ids(inside)
