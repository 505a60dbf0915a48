"""DeepSeek-V4, from its files to its tokens, against transformers' own model and layers."""

import random
import re
from itertools import cycle, product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.mxfp4 import FP4_VALUES

from forerun import LLM, DSparkDecodingConfig, SamplingParams
from forerun.checkpoints.drafter import default_config, load_drafter
from forerun.checkpoints.target import Target
from forerun.engine.sparse import SparsePagedAttention
from forerun.host import DraftPlan
from forerun.testing.probes import FailingAllocation, capture_on_cpu
from forerun.workers.chain import ChainBuilder
from tests.families.deepseek_v4 import BLOCK, PublishedV4
from tests.models import CONFIGS, VOCAB, acceptance_levels, dspark_drafter, random_prompts

HEAVY_RATIO = 8
PROMPTS = random_prompts([1, 6, 19, 12])
DRAFTERS = {"DSpark": DSparkDecodingConfig(adaptive_draft_len=False), "MTP": CONFIGS["eagle"]}


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each drafter, its checkpoint and the loaded target, whose weights are the same."""
    tiny = {name: PublishedV4(name, compress_rate_hca=HEAVY_RATIO) for name in DRAFTERS}
    return {
        name: (each, Target(each.write(tmp_path_factory.mktemp(name)), device="cpu"))
        for name, each in tiny.items()
    }


@torch.no_grad()
def check_output(model, prompts, results):
    """Each token and log-probability is what one uncached pass of transformers' model gives."""
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result.token_ids])
        best = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1)
        assert result.token_ids == best.indices.tolist()
        ours = [entry.logprob for entry in result.logprobs]
        assert ours == pytest.approx(best.values.tolist(), abs=1e-4)


def watch_drafts(monkeypatch):
    """A list that gets the logits of each draw."""
    draw, seen = ChainBuilder.draw, []

    def watched(chain, logits, *others, **options):
        seen.append(logits.clone())
        return draw(chain, logits, *others, **options)

    monkeypatch.setattr(ChainBuilder, "draw", watched)
    return seen


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_output_equals_transformers_with_nothing_to_set(drafter, checkpoints):
    tiny, target = checkpoints[drafter]
    config = default_config(target)
    assert config.decoding_type == drafter
    config = config.model_copy(update={"adaptive_draft_len": False})
    llm = LLM(target, config, max_batch_size=3, prefill_chunk_size=7)
    for rings in llm.core.runner.attention._rings.values():
        for ring in rings:
            ring[:-1] = torch.nan
    # The repeated prompt would hit a prefix cache, which has no rings to give.
    prompts = [*PROMPTS, PROMPTS[2]]
    results = [llm.submit(prompt, greedy(24)) for prompt in prompts]
    for _ in range(6):
        llm.step()
    llm.core.scheduler.restart()
    while llm.step():
        pass
    check_output(tiny.model, prompts, results)
    assert acceptance_levels(results) == {"zero", "partial", "full"}


def test_the_published_window_and_ratios(tmp_path):
    tiny = PublishedV4("DSpark", sliding_window=128, index_topk=40)
    prompts = random_prompts([123, 250])
    llm = LLM(tiny.write(tmp_path), DRAFTERS["DSpark"], device="cpu", prefill_chunk_size=150)
    check_output(tiny.model, prompts, llm.generate(prompts, greedy(12)))


def test_acceptance_ends_before_at_and_after_each_boundary(checkpoints, monkeypatch):
    tiny, target = checkpoints["DSpark"]
    prompts = [[index, *prompt] for index, prompt in enumerate(random_prompts([7, 8, 9, 18]))]
    plain = LLM(target).generate(prompts, greedy(40 + BLOCK + 1))
    sequences = [prompt + result.token_ids for prompt, result in zip(prompts, plain, strict=True)]
    llm, choices, endings = LLM(target, DRAFTERS["DSpark"]), random.Random(0), set()

    def scripted(step, drafter):
        """Drafts the true continuation, but for one wrong token at a random depth."""
        chain, drafts = step.chain(), []
        firsts = step.spec.requests.tokens[step.slots, 0].tolist()
        for first, start in zip(firsts, step.accepted.ends.tolist(), strict=True):
            right = choices.randrange(BLOCK + 1)
            tokens = (sequences[first] + [0] * 2 * BLOCK)[start + 1 : start + 1 + BLOCK]
            drafts.append([(token + (i == right)) % VOCAB for i, token in enumerate(tokens)])
            for ratio, last in product((4, HEAVY_RATIO), range(start, start + BLOCK + 1)):
                if last % ratio == ratio - 1 and start < len(prompts[first]) + 30:
                    endings.add((ratio, max(-2, min(start + right - last, 2))))
        for tokens in torch.tensor(drafts).T[: step.draft_len]:
            chain.draw(F.one_hot(tokens, VOCAB).float())
        return chain.drafts()

    monkeypatch.setattr(llm.worker, "draft", scripted)
    results = llm.generate(prompts, greedy(40))
    check_output(tiny.model, prompts, results)
    assert endings == set(product((4, HEAVY_RATIO), range(-2, 3)))
    assert acceptance_levels(results, BLOCK) == {"zero", "partial", "full"}


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafts_equal_the_reference(drafter, checkpoints, monkeypatch):
    (tiny, target), prompt = checkpoints[drafter], PROMPTS[1][:4]
    llm = LLM(target, DRAFTERS[drafter], prefill_chunk_size=3)
    logits, confidences = watch_drafts(monkeypatch), []
    if drafter == "DSpark":
        head = llm.draft_model.confidence_head["proj"]
        head.register_forward_hook(lambda *call: confidences.append(call[2].flatten().sigmoid()))
    result = llm.submit(prompt, greedy(40))
    while len(result.token_ids) < 10:
        logits.clear()
        llm.step()
        if not result.token_ids:
            continue
        if drafter == "MTP":
            expected = tiny.mtp_logits(prompt + result.token_ids, 3)
        else:
            expected, their_confidences = tiny.dspark_drafts(prompt + result.token_ids)
            torch.testing.assert_close(confidences[-1], their_confidences, atol=1e-4, rtol=0)
        torch.testing.assert_close(torch.cat(logits), expected, atol=1e-4, rtol=0)


def test_a_step_that_runs_out_of_memory_can_be_repeated(checkpoints):
    tiny, target = checkpoints["DSpark"]
    llm = LLM(target, DRAFTERS["DSpark"], prefill_chunk_size=12)
    # In the step that fails, one request decodes and one has a chunk that is longer than any ring.
    results = [llm.submit(prompt, greedy(12)) for prompt in PROMPTS[1:3]]
    llm.step()
    rings = [ring for each in llm.core.runner.attention._rings.values() for ring in each]
    before, commit_path, failures = (
        [ring.clone() for ring in rings],
        SparsePagedAttention.commit_path,
        [],
    )

    def failing(attention, *arguments):
        with FailingAllocation(5 * len(failures)):
            commit_path(attention, *arguments)

    with mock.patch.object(SparsePagedAttention, "commit_path", failing):
        while len(results[0].token_ids) == 1:
            try:
                llm.step()
            except torch.OutOfMemoryError as error:
                assert all(map(torch.equal, rings, before))
                failures.append(error)
    assert len(failures) > 4
    while llm.step():
        pass
    check_output(tiny.model, PROMPTS[1:3], results)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_steps_read_nothing_back_and_replay_with_ragged_budgets(drafter, checkpoints):
    tiny, target = checkpoints[drafter]
    llm = LLM(target, DRAFTERS[drafter], max_seq_len=64)
    plans = cycle([(3, 4)] * 3 + [(0, 0)] * 3)
    llm.core.speculator.draft_scheduler.plan = lambda size: DraftPlan(*next(plans))
    # The recording fails on a read-back.
    llm.core.runner.use_graphs(capture_on_cpu)
    check_output(tiny.model, PROMPTS, llm.generate(PROMPTS, greedy(12)))
    assert len(llm.core.runner.graphs) >= 2


def test_every_back_end_runs_it(checkpoints, device):
    tiny, target = checkpoints["DSpark"]
    llm = LLM(target.source, DRAFTERS["DSpark"], device=device)
    check_output(tiny.model, PROMPTS[2:3], llm.generate(PROMPTS[2:3], greedy(2)))


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_bfloat16_stays_close_to_float32(drafter, checkpoints):
    pytest.importorskip("transformers", "5.27", reason="5.17's own V4 fails in bfloat16")
    tiny, target = checkpoints[drafter]
    result = LLM(target.source, DRAFTERS[drafter], dtype="bfloat16").generate(
        PROMPTS[2], greedy(12)
    )[0]
    logits = tiny.model(torch.tensor([PROMPTS[2] + result.token_ids])).logits[0, -13:-1]
    expected = logits.log_softmax(1)[range(12), result.token_ids]
    assert (
        torch.tensor([each.logprob for each in result.logprobs]) - expected
    ).abs().median() < 0.05


def test_fp8_matrices_and_fp4_experts_are_read(checkpoints, tmp_path):
    tiny, _ = checkpoints["DSpark"]
    narrow, wide = dict(tiny.tensors), dict(tiny.tensors)
    for name, tensor in tiny.tensors.items():
        if ".experts." in name:
            codes = torch.randint(16, tensor.shape, dtype=torch.uint8)
            narrow[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            values, block = torch.tensor(FP4_VALUES)[codes.long()], (1, 32)
        elif re.search(r"attn\.w|main_proj", name):
            narrow[name] = tensor.to(torch.float8_e4m3fn)
            values, block = narrow[name].float(), (8, 8)
        else:
            continue
        scales = 2.0 ** torch.randint(-4, 0, (len(tensor) // block[0], tensor.shape[1] // block[1]))
        narrow[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
        wide[name] = values * scales.kron(torch.ones(block))
    options = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    folders = [
        tiny.write(tmp_path / "narrow", narrow, quantization_config=options, expert_dtype="fp4"),
        tiny.write(tmp_path / "wide", wide),
    ]
    targets = [Target(folder, "float32", "cpu") for folder in folders]
    for pair in [each.model for each in targets], list(map(load_drafter, folders, targets)):
        torch.testing.assert_close(*(each.state_dict() for each in pair), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("drafter", "name"),
    [
        ("DSpark", "mtp.0.main_norm.weight"),
        ("DSpark", "mtp.1.attn.attn_sink"),
        ("DSpark", "mtp.1.ffn.experts.3.w3.weight"),
        ("DSpark", "mtp.2.hc_head_fn"),
        ("MTP", "mtp.0.ffn.gate.bias"),
        ("MTP", "mtp.0.hc_attn_scale"),
    ],
)
def test_a_missing_tensor_is_named(drafter, name, checkpoints, tmp_path):
    tiny, target = checkpoints[drafter]
    folder = tiny.write(tmp_path, {key: each for key, each in tiny.tensors.items() if key != name})
    with pytest.raises(ValueError, match=f": {name} is missing$"):
        load_drafter(folder, target)


def test_trees_and_other_drafters_are_refused(checkpoints, tmp_path):
    tiny, target = checkpoints["DSpark"]
    with pytest.raises(ValueError, match="deepseek_v4 model can't verify trees"):
        LLM(target, CONFIGS["dspark_tree"])
    with pytest.raises(ValueError, match="has a drafter for DSpark, which MTP can't run"):
        LLM(target, CONFIGS["eagle"])
    with pytest.raises(ValueError, match="residual has several streams"):
        dspark_drafter(target)
    bare = {name: each for name, each in tiny.tensors.items() if not name.startswith("mtp.")}
    config = default_config(Target(tiny.write(tmp_path, bare)))
    assert (config.decoding_type, config.drafts_trees) == ("NGram", False)
