"""Gemma 4's assistant, built, saved and run by transformers' own class."""

import copy
import itertools
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forerun import LLM, Gemma4AssistantDecodingConfig, SamplingParams
from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.host import DraftPlan
from forerun.testing.probes import capture_on_cpu
from tests.engine.test_lossless import OPTIONS
from tests.models import (
    TREE,
    VOCAB,
    WIDTH,
    acceptance_levels,
    random_prompts,
    randomise,
    tiny_model,
    token_ids,
    transformers_greedy,
)
from tests.references import record_drafts

pytestmark = pytest.mark.usefixtures("no_grad")

PROMPTS = random_prompts([1, 13, 6, 2, 21])
WINDOW, OWN_WIDTH = 4, 40
KINDS = ["sliding_attention", "full_attention"]
SHARED = {"sliding_window": WINDOW, "global_head_dim": 16}
SHARED |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 6}


@torch.no_grad()
def quieten(model, scale):
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.fill_(scale)
        layer.post_feedforward_layernorm.weight.fill_(scale)
        layer.self_attn.q_norm.weight.mul_(0.5)
    return model


def gemma(family="gemma4", dtype=torch.float64):
    """Its last two layers reuse keys, so the assistant reads layers 2 and 3."""
    options = {"num_hidden_layers": 6, "layer_types": KINDS * 3, "num_kv_shared_layers": 2}
    if family == "gemma4":
        options |= {"hidden_size_per_layer_input": 0}
    return quieten(tiny_model(f"{family}_text", dtype, **options | SHARED), 0.08)


def assistant(folder, target, text=(), **keys):
    """It knows what mostly follows each token, so it is right often but not always."""
    sizes = {"hidden_size": OWN_WIDTH, "intermediate_size": 24, "vocab_size": VOCAB, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
    sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    sizes |= {"num_hidden_layers": 3, "layer_types": KINDS[:1] + KINDS}
    family = target.config.model_type
    config = AutoConfig.for_model(
        family.replace("text", "assistant"),
        text_config={"model_type": family} | sizes | SHARED | dict(text),
        backbone_hidden_size=WIDTH,
        **keys,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    quieten(randomise(model.to(target.dtype).eval(), seed=3), 0.05)
    model.model.layers[1].layer_scalar.fill_(0.8)
    model.pre_projection.weight.mul_(0.1)[:WIDTH, :WIDTH] += torch.eye(WIDTH)
    model.lm_head.weight.mul_(0.05)[:, :WIDTH] = target.lm_head.weight
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.arange(VOCAB) * 7 % VOCAB)
    model.save_pretrained(folder)
    return model


def engine(folder, target, device=None, **options):
    options = {"max_draft_len": 3, "adaptive_draft_len": False} | options
    config = Gemma4AssistantDecodingConfig(speculative_model=folder, **options)
    target = Target(copy.deepcopy(target), device=device)
    return LLM(target, config, max_batch_size=3, prefill_chunk_size=8, max_seq_len=64)


def their_logits(target, model, sequence, drafts):
    """[drafts, V]. As in vLLM and SGLang, every step has the position of the last row."""
    seen = target.model(torch.tensor([sequence[:-1]]), return_shared_kv_states=True)
    shared = dict(seen.shared_kv_states)
    shared[KINDS[0]] = tuple(each[:, :, -WINDOW:] for each in shared[KINDS[0]])
    state, position, logits = seen.last_hidden_state[:, -1:], [[len(sequence) - 2]], []
    for token in sequence[-1:] + drafts[:-1]:
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
        output = model(
            inputs_embeds=inputs, position_ids=torch.tensor(position), shared_kv_states=shared
        )
        state, row = output.last_hidden_state, output.logits[0, 0]
        if model.masked_embedding is not None:  # transformers gives the rest a floor, not nothing
            row = row.masked_fill(row == row.min(), -torch.inf)
        logits.append(row)
    return torch.stack(logits)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("assistant"), gemma()
    with torch.no_grad():
        return folder, target, assistant(folder, target, **CLUSTERED)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("gemma4", CLUSTERED), ("gemma4", {"tie_word_embeddings": False}), ("gemma4_unified", {})],
)
def test_drafts_equal_transformers(family, keys, tmp_path):
    target = gemma(family)
    model = assistant(tmp_path, target, **keys)
    llm = engine(tmp_path, target, use_rejection_sampling=True)
    records = record_drafts(llm)
    results = llm.generate(PROMPTS[:2], SamplingParams(temperature=0, max_tokens=10))
    assert 0 < results[1].stats.accepted < results[1].stats.drafted
    for sequence, index, drafts in records:
        expected = their_logits(target, model, sequence, drafts.tokens[index].tolist())
        torch.testing.assert_close(drafts.logits[index], expected, atol=1e-4, rtol=0)
        assert torch.equal(drafts.tokens[index], expected.argmax(1))


def test_a_tree_reads_the_accepted_cells_before_they_are_moved(stored):
    folder, target, model = stored
    llm = engine(folder, target, **TREE, use_ngram_grafts=False)
    records, taken = record_drafts(llm), []
    llm.worker.register_forward_hook(lambda worker, inputs, output: taken.append(output.path))
    llm.generate(PROMPTS[1:3], SamplingParams(temperature=1, seed=0, max_tokens=10))
    assert any((path > torch.arange(path.shape[1])).any() for path in taken)
    for sequence, index, drafts in records:
        paths = [[]]
        for token, parent in zip(drafts.tokens[index], drafts.parents[index], strict=True):
            paths.append([*paths[parent], int(token)])
        for node in (1, -1):
            path = paths[1:][node]
            chances = their_logits(target, model, sequence, path).softmax(1)[range(len(path)), path]
            assert drafts.survival[index, node] == pytest.approx(float(chances.prod()), abs=1e-4)


def test_the_cap_and_suppressed_tokens_which_only_vllm_applies(tmp_path):
    target = gemma()
    model = assistant(tmp_path, target, {"final_logit_softcapping": 3.0})
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [5, 9]}))
    llm = engine(tmp_path, target, use_rejection_sampling=True)
    records = record_drafts(llm)
    llm.generate(PROMPTS[2], SamplingParams(temperature=0, max_tokens=1))
    [(sequence, _, drafts)] = records
    expected = (their_logits(target, model, sequence, drafts.tokens[0].tolist()) / 3).tanh() * 3
    expected[:, [5, 9]] = -torch.inf
    torch.testing.assert_close(drafts.logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [{}, TREE])
def test_output_equals_plain_decoding(shape, stored):
    folder, target, _ = stored
    llm, plain = engine(folder, target, **shape), LLM(copy.deepcopy(target))
    params = [SamplingParams(seed=i, max_tokens=24, **options) for i, options in enumerate(OPTIONS)]
    assert token_ids(llm.generate(PROMPTS, params)) == token_ids(plain.generate(PROMPTS, params))
    # The longest prompt now comes from the prefix cache.
    results = llm.generate(PROMPTS[3:], SamplingParams(temperature=0, max_tokens=24))
    assert token_ids(results) == [transformers_greedy(target, each, 24) for each in PROMPTS[3:]]
    assert acceptance_levels(results) == {"zero", "partial", "full"}
    assert results[1].stats.cached_prompt_tokens == 16


@pytest.mark.parametrize("options", [{"use_block_verification": True}, TREE])
def test_replayed_steps_give_what_eager_ones_do(options, stored, native_device):
    folder, target = stored[0], gemma(dtype=torch.float32)
    graphed, eager = (engine(folder, target, native_device, **options) for _ in range(2))
    eager.core.runner.graphs = None
    if native_device.type == "cpu":
        graphed.core.runner.use_graphs(capture_on_cpu)
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=8)
    ours, theirs = (llm.generate(PROMPTS[:2], params) for llm in (graphed, eager))
    assert len(graphed.core.runner.graphs)
    assert [(r.token_ids, r.stats) for r in ours] == [(r.token_ids, r.stats) for r in theirs]


def test_every_back_end_drafts_the_same_trees(device, tmp_path):
    target = gemma(dtype=torch.float32)
    model = assistant(tmp_path, target)
    tree = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 3, "max_total_draft_tokens": 12}
    llm = engine(tmp_path, target, device, **tree, max_draft_len=2, use_ngram_grafts=False)
    llm.core.runner.graphs = None  # a replay runs no hooks
    records = record_drafts(llm)
    llm.generate(PROMPTS[2], SamplingParams(temperature=1, seed=0, max_tokens=2))
    [_, (sequence, _, drafts)] = records
    tokens, parents = drafts.tokens[0].tolist(), drafts.parents[0].tolist()
    path = [tokens[parents[-1] - 1], tokens[-1]]
    chances = their_logits(target, model, sequence, path).softmax(1)[[0, 1], path]
    assert float(drafts.survival[0, -1]) == pytest.approx(float(chances.prod()), abs=1e-4)


def test_the_scheduler_may_idle_and_resume(stored):
    folder, target, _ = stored
    llm = engine(folder, target, adaptive_draft_len=True)
    plans = itertools.cycle([DraftPlan(0, 0)] * 2 + [DraftPlan(3, None)] * 3 + [DraftPlan(2, 1)])
    llm.core.speculator.draft_scheduler.plan = lambda batch: next(plans)
    [result] = llm.generate(PROMPTS[2], SamplingParams(temperature=0, max_tokens=16))
    assert result.token_ids == transformers_greedy(target, PROMPTS[2], 16)
    assert result.stats.accepted


def test_the_kind_is_found_from_the_checkpoint(stored):
    folder, target, _ = stored
    config = default_config(Target(copy.deepcopy(target)), str(folder))
    assert config == Gemma4AssistantDecodingConfig(speculative_model=folder)


def test_an_assistant_for_another_target_is_refused(stored, tmp_path):
    folder, target, _ = stored
    with pytest.raises(ValueError, match="is for Gemma 4, not for a llama model"):
        engine(folder, tiny_model())
    assistant(tmp_path, target, {"num_key_value_heads": 4})
    with pytest.raises(
        ValueError, match="reads 4 KV heads of 8 channels, but the target's layer 2"
    ):
        engine(tmp_path, target)
