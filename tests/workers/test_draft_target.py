"""A draft model, against the same model run alone in transformers."""

import copy
import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, DraftTargetDecodingConfig, SamplingParams, get_spec_worker
from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.cli.lineup import configs_to_compare
from forerun.drafters import DraftModel, build_drafter
from forerun.drafters.draft_model import LayeredModel
from forerun.host import DraftPlan, Prices
from forerun.models.int8 import MAX_ROWS, Int8Matrix, rough_rms_norm
from forerun.testing import (
    Reference,
    ToyHost,
    check_no_read_back,
    check_same_tokens,
    check_slot_isolation,
    check_worker,
)
from forerun.testing.probes import capture_on_cpu
from forerun.testing.toy_model import MAX_SEQ_LEN, VOCAB_SIZE
from forerun.workers.candidates import Candidates
from forerun.workers.chain import MIN_SCORING_TEMPERATURE
from tests.models import (
    FIXED,
    TREE,
    VOCAB,
    acceptance_levels,
    random_prompts,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)
from tests.references import build_tree, paths_of, record_drafts

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = random_prompts([1, 2, 21, 9], seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=20)
CROWDED = {"max_batch_size": 3, "prefill_chunk_size": 5}
KEEP_LOGITS = {"use_rejection_sampling": True}
FREE = Prices(level=0, draft=0)

pytestmark = pytest.mark.usefixtures("no_grad")


def imitation(model, noise=0.25, vocab_size=None):
    """A model that often agrees with `model`."""
    small, generator = copy.deepcopy(model), torch.Generator().manual_seed(5)
    for weight in small.parameters():
        weight += noise * weight.std() * torch.randn(weight.shape, generator=generator)
    if vocab_size:
        torch.manual_seed(0)
        small.resize_token_embeddings(vocab_size, mean_resizing=False)
    return small


def engine(model, small, config=(), prices=None, **options):
    config = DraftTargetDecodingConfig(**{"max_draft_len": 3} | FIXED | dict(config))
    llm = LLM(model, config, draft_model=small, **options)
    llm.core.speculator.draft_scheduler.prices = lambda batch: prices
    return llm


def logits_after(small, tokens):
    return small(torch.tensor([tokens]), logits_to_keep=1).logits[0, 0]


def check_chains(records, small):
    assert records
    for sequence, index, drafts in records:
        tokens = drafts.tokens[index].tolist()
        expected = small(torch.tensor([sequence + tokens[:-1]])).logits[0, len(sequence) - 1 :]
        torch.testing.assert_close(drafts.logits[index], expected, atol=1e-4, rtol=0)
        assert tokens == expected.argmax(1).tolist()


def toy_drafter(model):
    """The toy target, less its last layer."""
    layered = LayeredModel(model.embedding, model.layers[:1], torch.nn.Identity(), model.head)
    sizes = {"vocab_size": VOCAB_SIZE, "target_vocab_size": VOCAB_SIZE}
    return DraftModel(
        layered, num_caches=1, max_positions=MAX_SEQ_LEN, device=model.device, **sizes
    )


def worker_with(**options):
    return get_spec_worker(DraftTargetDecodingConfig(max_draft_len=3, **options).resolve())


def test_the_worker_conforms(native_device):
    check_worker(worker_with(**KEEP_LOGITS), toy_drafter, device=native_device)


def test_trees_conform_where_they_differ_from_chains():
    host = ToyHost()
    subject = host.subject(worker_with(**TREE), toy_drafter(host.model))
    for check in (check_no_read_back, check_same_tokens, check_slot_isolation):
        check(subject)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_chains_are_those_of_the_model_alone(family):
    model = tiny_model(family)
    llm = engine(model, small := imitation(model), KEEP_LOGITS, **CROWDED)
    records, results = record_drafts(llm), llm.generate(PROMPTS, GREEDY)
    assert token_ids(results) == token_ids(LLM(model).generate(PROMPTS, GREEDY))
    assert acceptance_levels(results) == {"zero", "partial", "full"}
    check_chains(records, small)


def test_drafts_are_right_after_idle_steps_and_a_prefix_cache_hit():
    model = tiny_model()
    llm = engine(model, small := imitation(model), KEEP_LOGITS, prefill_chunk_size=12)
    plans = [(3, None)] * 3 + [(0, 0)] * 36 + [(1, 0), (3, 2), (0, 4), (0, 0), (2, 0), (3, 3)]
    plans = itertools.cycle(plans)
    llm.core.speculator.draft_scheduler.plan = lambda batch: DraftPlan(*next(plans))
    records = record_drafts(llm)
    results = llm.generate(PROMPTS[1:3], GREEDY.model_copy(update={"max_tokens": 55}))
    [again] = llm.generate([[*(PROMPTS[2] + results[1].token_ids)[:64], 7]], GREEDY)
    assert again.stats.cached_prompt_tokens == 64
    check_chains(records, small)


def test_fixed_trees_are_those_of_the_model_alone():
    model = tiny_model()
    small = imitation(model)
    llm = engine(model, small, TREE | {"use_ngram_grafts": False}, **CROWDED)
    records = record_drafts(llm)
    llm.generate(PROMPTS, GREEDY.model_copy(update={"max_tokens": 8}))
    for sequence, index, drafts in records:

        def children_of(path, sequence=sequence):
            chances = (logits_after(small, sequence + path) / MIN_SCORING_TEMPERATURE).softmax(0)
            return dict(sorted(enumerate(chances.tolist()), key=lambda child: -child[1]))

        paths = paths_of(drafts.tokens[index].tolist(), drafts.parents[index].tolist())
        assert paths == [path for path, _ in build_tree(children_of, width=3, depth=3, size=8)]


@pytest.mark.parametrize("ngrams", [False, True])
def test_each_row_of_a_priced_tree_is_its_path_run_alone(ngrams, monkeypatch):
    model, expanded, expand = tiny_model(), [], Candidates.expand

    def note(tree, path, logits, *others):
        expanded.append(([*map(ord, tree.text + path)], len(path), dict(logits)))
        return expand(tree, path, logits, *others)

    monkeypatch.setattr(Candidates, "expand", note)
    config = TREE | {"max_draft_len": 5, "use_ngram_grafts": ngrams}
    llm = engine(model, small := imitation(model, 0.5), config, Prices(0.1, 0.02), **CROWDED)
    prompts = [*PROMPTS[:2], PROMPTS[3] * 2]
    params = [GREEDY, SamplingParams(seed=1, max_tokens=8), GREEDY]
    results = llm.generate(prompts, params)
    assert token_ids(results) == token_ids(LLM(model).generate(prompts, params))
    assert acceptance_levels(results) == {"zero", "partial", "full"}
    assert max(depth for _, depth, _ in expanded) == 4
    for tokens, _, logits in expanded:
        expected = logits_after(small, tokens).topk(len(logits))
        assert [*map(ord, logits)] == expected.indices.tolist()
        assert [*logits.values()] == pytest.approx(expected.values.tolist(), abs=1e-4)


def passes_and_stats(llm, prompt, params):
    passes = []
    with llm.draft_model.register_forward_pre_hook(lambda *_: passes.append(1)):
        [result] = llm.generate([prompt], params)
    return len(passes) / (result.stats.steps + 1), result.stats


def test_prices_stop_passes_and_drop_drafts():
    model, config = tiny_model(), TREE | {"use_ngram_grafts": False}
    free, dear_levels, dear_drafts = (
        passes_and_stats(engine(model, model, config, prices), PROMPTS[2], GREEDY)
        for prices in (FREE, Prices(1, 0), Prices(0, 0.3))
    )
    assert free[0] > 2
    assert free[1].drafted / free[1].steps > 7
    assert (dear_levels[0], dear_levels[1].tokens_per_step) == (1, pytest.approx(2, abs=0.11))
    assert dear_drafts[1].drafted / dear_drafts[1].steps < 4


def test_a_priced_tree_stops_at_max_tokens():
    model = tiny_model()
    llm = engine(model, model, TREE | {"use_ngram_grafts": False}, FREE)
    records = record_drafts(llm)
    llm.generate([PROMPTS[2]], GREEDY.model_copy(update={"max_tokens": 3}))
    assert [drafts.parents.tolist() for *_, drafts in records] == [[[0, 0, 0]], [[]]]


def test_copied_text_takes_one_pass_for_many_tokens():
    model = tiny_model()
    for layer in model.model.layers:  # the next token follows from the last, so the text cycles
        layer.self_attn.o_proj.weight.zero_()
    [cycling] = LLM(model).generate([[3]], GREEDY.model_copy(update={"max_tokens": 60}))
    llm = engine(model, model, TREE | {"max_draft_len": 6}, Prices(1, 0.05))
    passes, stats = passes_and_stats(llm, cycling.token_ids, GREEDY)
    assert passes == 1
    assert stats.tokens_per_step > 4


def test_a_priced_tree_foresees_the_targets_draws():
    """A model drafts for itself, with one child for each node: only the noise can tell which."""
    model = tiny_model(vocab_size=600)
    model.lm_head.weight *= 2
    config = TREE | {"dynamic_tree_max_topK": 1, "max_total_draft_tokens": 3}
    llm = engine(model, model, config | {"use_ngram_grafts": False}, FREE)
    [result] = llm.generate([PROMPTS[2]], SamplingParams(temperature=1.2, seed=3, max_tokens=81))
    assert result.stats.tokens_per_step > 3.3


def test_the_scheduler_sets_prices():
    model = tiny_model()
    config = DraftTargetDecodingConfig(use_dynamic_tree=True)
    llm = LLM(model, config, draft_model=model, max_batch_size=1)
    llm.core.speculator.adapt(lambda: lambda batch, drafts, depth: 100 + drafts + 5 * depth)
    seen = []
    llm.worker.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[5].prices))
    assert token_ids(llm.generate([[1]], GREEDY)) == token_ids(LLM(model).generate([[1]], GREEDY))
    assert seen[-1].level == pytest.approx(5 * seen[-1].draft)
    assert 1 / 100 < seen[-1].draft < 13 / 100


@pytest.mark.parametrize("config", [KEEP_LOGITS, TREE])
def test_graphs_give_the_same_tokens_and_acceptance(config):
    model, runs = tiny_model(), []
    for uses_graphs in (False, True):
        llm = engine(model, imitation(model), config, max_batch_size=3)
        if uses_graphs:
            llm.core.runner.use_graphs(capture_on_cpu)
        results = llm.generate(PROMPTS[1:], GREEDY)
        runs.append([(one.token_ids, one.stats.accepted_by_position) for one in results])
    assert len(llm.core.runner.graphs)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("vocab_size", [VOCAB - 8, VOCAB + 16])
@pytest.mark.parametrize(("config", "prices"), [(KEEP_LOGITS, None), (TREE, None), (TREE, FREE)])
def test_heads_of_different_widths(vocab_size, config, prices):
    model = tiny_model()
    llm = engine(model, imitation(model, 0.05, vocab_size), config, prices)
    prompts, params = [[VOCAB - 1, 3]] * 2, [GREEDY, SamplingParams(seed=0, max_tokens=20)]
    greedy, sampled = llm.generate(prompts, params)
    assert greedy.token_ids == LLM(model).generate(prompts[:1], GREEDY)[0].token_ids
    assert min(greedy.stats.tokens_per_step, sampled.stats.tokens_per_step) > 1.5


@pytest.mark.parametrize(("config", "prices"), [({}, None), (TREE, None), (TREE, FREE)])
def test_a_shorter_context_just_stops_drafting(config, prices):
    model = tiny_model()
    llm = engine(model, tiny_model(max_position_embeddings=16), config, prices)
    records = record_drafts(llm)
    prompts = PROMPTS[2:]
    assert token_ids(llm.generate(prompts, GREEDY)) == token_ids(
        LLM(model).generate(prompts, GREEDY)
    )
    drafted = {(len(seq) + 2 <= 16, bool(drafts.counts[i])) for seq, i, drafts in records}
    assert drafted == {(True, True), (False, False)}


def test_a_draft_model_runs_on_another_hosts_layers():
    model = tiny_model(tie_word_embeddings=True)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "lm_head" not in name}
    stored = json.loads(model.config.to_json_string(use_diff=False)), tensors
    reference = Reference(stored, stored)
    host = ToyHost(model=reference._model)
    drafter = build_drafter(*stored, reference._model.parts)
    _, updates = host.run(worker_with(), drafter, PROMPTS[2:3], [GREEDY])
    assert {len(update.new_tokens) for update in updates if update.drafts} == {4}


def saved(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_folder_is_recognised_and_gets_a_tree(tmp_path):
    extended = tiny_tokenizer()
    extended.add_tokens(["<think>"])
    small = saved(tmp_path / "small", tiny_model(vocab_size=272), extended)
    target = Target(saved(tmp_path / "large", tiny_model(vocab_size=257), tiny_tokenizer()))
    config = default_config(target, small)
    assert config == DraftTargetDecodingConfig(speculative_model=small, use_dynamic_tree=True)
    compared = configs_to_compare(target, [small])
    assert not compared["DraftTarget chain"].use_dynamic_tree
    assert compared["DraftTarget tree"] == config
    llm = LLM(target, config.model_dump() | FIXED, max_batch_size=1)
    assert llm.generate([[1]], GREEDY)[0].stats.tokens_per_step > 1


def test_refusals(tmp_path):
    target = Target(saved(tmp_path / "large", tiny_model(vocab_size=257), tiny_tokenizer()))
    other = saved(tmp_path / "other", tiny_model(vocab_size=257), tiny_tokenizer())
    file = tmp_path / "other" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"], "b": 64}
    file.write_text(json.dumps(tokenizer))
    hybrid = tiny_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    for source, message in [
        (other, r"other can't draft for .*large.* another tokenizer: token 64 is 'b' in it"),
        (saved(tmp_path / "wide", tiny_model(vocab_size=2000)), "another tokenizer: 2000 tokens"),
        (saved(tmp_path / "hybrid", hybrid), "hybrid can't be a draft model: .* rolled back"),
        (None, "needs a speculative_model"),
    ]:
        with pytest.raises(ValueError, match=message):
            LLM(target, DraftTargetDecodingConfig(speculative_model=source))


@pytest.mark.parametrize("count", [0, 1, MAX_ROWS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_int8_matrix_is_within_its_rounding(count, dtype):
    torch.manual_seed(0)
    weight, bias = (torch.randn(51, 96) * torch.rand(51, 1)).to(dtype), torch.randn(51).to(dtype)
    if not Int8Matrix.takes(weight):
        pytest.skip("this CPU has no int8 kernels")
    rows = (torch.randn(1, count, 96) * torch.linspace(0, 5, count)[:, None]).to(dtype)
    expected = torch.nn.functional.linear(rows.float(), weight.float(), bias.float())
    product = Int8Matrix(weight).multiply(rows, bias)
    assert (product.dtype, product.shape) == (dtype, expected.shape)
    assert (product - expected).norm() <= 0.02 * expected.norm()


def test_a_rough_norm_is_within_its_rounding_even_of_zeros():
    torch.manual_seed(0)
    rows, residual = (torch.randn(2, 3, 96) * torch.tensor([[0], [1], [3e4]])).bfloat16()
    weight = torch.randn(96).bfloat16()
    expected = torch.rms_norm(rows + residual, [96], weight, 1e-5)
    normed = rough_rms_norm(rows, weight, 1e-5, residual)
    torch.testing.assert_close(normed, expected, rtol=0.02, atol=0)


@pytest.mark.demo_model
def test_the_demo_model_drafts_as_in_transformers_and_nearly_so_in_int8():
    alone = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    target, params = Target(alone), GREEDY.model_copy(update={"max_tokens": 16})
    options = {"max_batch_size": 1, "max_seq_len": 128}
    config = {"decoding_type": "DraftTarget", "speculative_model": SMALL, **FIXED, **KEEP_LOGITS}
    plain = LLM(target, **options)
    prompt = AutoTokenizer.from_pretrained(SMALL).encode("The sky is blue because")
    expected = plain.generate(prompt, params)[0].token_ids

    full = LLM(target, config | {"draft_precision": "full"}, **options)
    records = record_drafts(full)
    assert full.generate(prompt, params)[0].token_ids == expected
    for sequence, _, drafts in records[:2]:
        logits = alone(torch.tensor([sequence + drafts.tokens[0].tolist()[:-1]])).logits[0, -5:]
        torch.testing.assert_close(drafts.logits[0], logits, atol=2e-3, rtol=0)

    [result] = LLM(target, config, **options).generate(prompt, params)
    assert result.token_ids == expected
    assert result.stats.tokens_per_step >= 3
