"""The n-gram worker in hosts. Its kernels have tests of their own."""

import pytest
import torch

from forerun import LLM, NGramDecodingConfig, NGramWorker, SamplingParams, load_decoding_config
from forerun.host import Phase
from forerun.testing import ToyHost, check_failures, check_graph_replay, check_worker
from forerun.workers.ngram import PRIVATE_BUCKETS, PUBLIC_BUCKETS
from tests.kernels import lookup_oracle as oracle
from tests.models import FIXED, TREE, acceptance_levels, random_prompts, tiny_llm, token_ids
from tests.test_speculator import Host, greedy_sampler

pytestmark = pytest.mark.usefixtures("no_grad")

PROMPTS = random_prompts([1, 2, 21, 9], seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=30)
PUBLIC = {"is_public_pool": True}


def follow_with_the_oracle(llm):
    """Checks each step's drafts, given the target's logits."""
    config, pools, checked = llm.worker.config, {}, []
    public = oracle.Pool(PUBLIC_BUCKETS)

    def hook(worker, arguments, output):
        logits, step = arguments[3], arguments[5]
        rows, texts = {}, {}
        for index, work in enumerate(step.work):
            if work.phase == Phase.LAST_CHUNK:
                pools[work.slot] = public if config.is_public_pool else oracle.Pool(PRIVATE_BUCKETS)
            if work.phase < Phase.LAST_CHUNK:
                continue
            length = work.start + (1 if work.phase == Phase.DECODE else work.num_rows)
            text = step.requests.tokens[work.slot, :length].tolist()
            drafts = step.drafts.tokens[index].tolist(), step.drafts.parents[index].tolist()
            emitted = output.new_tokens[index, : output.new_tokens_lens[index]].tolist()
            for row, path in enumerate(oracle.paths(*drafts)):
                if path is not None:
                    best = logits[step.logit_offsets[index] + row].sort(descending=True)
                    chances = best.values[:8].float().softmax(0).tolist()
                    predicted = dict(zip(best.indices[:8].tolist(), chances, strict=True))
                    is_accepted = path == emitted[:-1][: len(path)]
                    seen = text + path, predicted, is_accepted, length
                    rows.setdefault(pools[work.slot], []).append(seen)
            texts[index] = pools[work.slot], text + emitted
        for pool, seen in rows.items():
            pool.learn(seen)
        shape = {"depth": 3, "width": config.tree_width, "size": config.max_drafts}
        drafts = output.next_drafts
        for index, (pool, text) in texts.items():
            found = oracle.drafts_of(
                drafts.tokens[index], drafts.parents[index], drafts.survival[index]
            )
            assert found == oracle.grow(pool, text, longest_match=8, **shape)
            checked.append(found)

    llm.worker.register_forward_hook(hook)
    return checked


@pytest.mark.parametrize("options", [{}, TREE, TREE | PUBLIC], ids=["chain", "tree", "public"])
def test_drafts_equal_the_oracles(options):
    llm = tiny_llm("ngram", config=options, max_batch_size=3, prefill_chunk_size=5)
    checked = follow_with_the_oracle(llm)
    results = llm.generate(PROMPTS, GREEDY)
    assert len(checked) > 40
    assert token_ids(results) == token_ids(tiny_llm().generate(PROMPTS, GREEDY))
    assert acceptance_levels(results) == {"zero", "partial", "full"}


def test_a_tree_conforms(native_device):
    config = NGramDecodingConfig(max_draft_len=3, use_rejection_sampling=True, **TREE)
    check_worker(NGramWorker(config), lambda model: None, device=native_device)


def test_a_public_pool_survives_failures_and_replays(native_device):
    host = ToyHost(native_device)
    worker = NGramWorker(NGramDecodingConfig(max_draft_len=3, **TREE, **PUBLIC))
    check_failures(host.subject(worker, None))
    check_graph_replay(host, worker, None)


@pytest.mark.parametrize("is_public", [False, True])
def test_only_a_public_pool_lets_a_request_learn_from_the_one_before(is_public):
    llm = tiny_llm("ngram", config=TREE | {"is_public_pool": is_public}, max_batch_size=1)
    first, second = (llm.generate([PROMPTS[2]], GREEDY)[0].stats for _ in range(2))
    assert second.cached_prompt_tokens
    assert second.steps < 0.7 * first.steps if is_public else second.steps == first.steps


@pytest.mark.parametrize("method", ["use_rejection_sampling", "use_block_verification"])
def test_a_public_pool_cannot_bias_requests_that_share_a_seed(method):
    """The later requests' drafts come from the first's output, and so from their own noise."""
    llm = tiny_llm("ngram", config=PUBLIC | {method: True}, max_batch_size=1)
    params = SamplingParams(temperature=0.5, seed=3, max_tokens=30)
    results = llm.generate([PROMPTS[2]] * 3, params)
    assert token_ids(results) == token_ids(tiny_llm().generate([PROMPTS[2]], params)) * 3
    assert results[2].stats.accepted > results[0].stats.accepted


def test_a_host_with_no_logits_still_fills_a_public_pool():
    prompt = random_prompts([5], vocab=8)[0]
    host, runs = Host("public", [prompt]), []
    for _ in range(2):
        steps = []
        while sum(map(len, steps)) < 12:
            steps.append(host.step("a", greedy_sampler)[0].new_tokens)
        runs.append(steps)
        host.speculator.remove("a")
        host.speculator.add("a", prompt, GREEDY)
    first, second = ([token for step in steps for token in step][:12] for steps in runs)
    assert first == second
    assert len(runs[1]) < len(runs[0])


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (7, 1, 7)),
        ({"use_dynamic_tree": True}, (7, 6, 15)),
        ({"use_dynamic_tree": True, "max_total_draft_tokens": 4}, (4, 6, 4)),
        ({"use_dynamic_tree": True, "max_total_draft_tokens": 63}, (7, 21, 63)),
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}, (7, 2, 14)),
        ({"use_dynamic_tree": True, "max_draft_len": 1}, (1, 15, 15)),
    ],
)
def test_a_trees_shape(options, shape):
    config = NGramDecodingConfig(**options)
    assert (config.max_depth, config.tree_width, config.max_drafts) == shape


def test_a_tree_that_cannot_be_filled_is_refused():
    with pytest.raises(ValueError, match="at most 6 nodes"):
        NGramDecodingConfig(max_draft_len=2, **TREE)


def test_tensorrt_llms_options_load(tmp_path):
    path = tmp_path / "options.yaml"
    path.write_text(
        "disable_overlap_scheduler: true\nspeculative_config:\n  decoding_type: NGram\n"
        "  max_draft_len: 4\n  max_total_draft_tokens: 4\n  max_matching_ngram_size: 3\n"
        "  is_keep_all: true\n  is_use_oldest: true\n  is_public_pool: true\n"
    )
    config = load_decoding_config(path)
    assert (config.max_drafts, config.drafts_trees, config.is_public_pool) == (4, False, True)


@pytest.mark.demo_model
def test_a_tree_speeds_the_demo_model_up_with_calibrated_survival():
    config = NGramDecodingConfig(use_dynamic_tree=True, **FIXED)
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", config, dtype=torch.float32, max_seq_len=256)
    prompt = llm.encode_question("Write Python functions that add and subtract two numbers.")
    params, expected = SamplingParams(temperature=0, max_tokens=48), []
    llm.worker.register_forward_hook(
        lambda *call: expected.append(float(call[2].verified_drafts.survival.sum()))
    )
    [result] = llm.generate([prompt], params)
    assert [result.token_ids] == token_ids(
        LLM(llm.target, max_seq_len=256).generate([prompt], params)
    )
    assert result.stats.tokens_per_step > 1.3
    assert 0.5 < sum(expected) / result.stats.accepted < 2
