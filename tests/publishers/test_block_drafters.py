"""Forerun's DSpark and DFlash drafts against those of the code that wrote the checkpoint."""

import copy
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from forerun import LLM, SamplingParams
from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from tests.models import TREE, VOCAB, WIDTH, random_prompts, tiny_model
from tests.publishers.block_drafters import (
    RANK,
    SELECTOR,
    modelopt,
    specforge,
    speculators,
    z_lab,
)
from tests.references import record_drafts

QWEN = tiny_model("qwen3", torch.float32, num_hidden_layers=4)
GEMMA = tiny_model(
    "gemma3_text",
    torch.float32,
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
# The last token lies in the padding of the drafters that have a narrower vocabulary.
PROMPTS = [[*prompt, VOCAB - 1] for prompt in random_prompts([10, 1, 5])]
# Hot sampling accepts some of a random drafter's drafts.
PARAMS = [SamplingParams(temperature=t, seed=1, max_tokens=9) for t in (0, 3, 9)]

SLIDING = {"use_sliding_window": True, "sliding_window": 5}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 8
CAPPED = {"output_multiplier": 0.6, "final_logit_softcapping": 2.0}
MARKOV = {"projector_type": "dspark", "markov_rank": RANK}
CONFIDENT = MARKOV | {"use_confidence_head": True}

CASES = {
    "z-lab": partial(z_lab),
    "z-lab default layers and block": partial(
        z_lab, nested={"target_layer_ids": None, "block_size": None}, num_hidden_layers=1
    ),
    "z-lab sliding": partial(z_lab, **MIXED),
    "z-lab sliding by max_window_layers": partial(z_lab, **SLIDING, max_window_layers=1),
    "z-lab is_causal": partial(z_lab, is_causal=True),
    "z-lab sliding not is_causal": partial(z_lab, **MIXED, is_causal=False),
    "z-lab yarn": partial(z_lab, rope_parameters=YARN, max_position_embeddings=32),
    "z-lab short max_position_embeddings": partial(z_lab, max_position_embeddings=8),
    "z-lab bias and gelu": partial(z_lab, attention_bias=True, hidden_act="gelu"),
    "z-lab scales": partial(z_lab, nested=CAPPED | {"input_embedding_scale": 3.0}),
    "z-lab scales at the top level": partial(z_lab, **CAPPED, input_embedding_scale=3.0),
    "z-lab narrower": partial(z_lab, vocab_size=VOCAB - 5),
    "z-lab DFlash 2": partial(z_lab, nested=SELECTOR | CAPPED, **MIXED, is_causal=False),
    "z-lab on Gemma": partial(z_lab, nested={"input_embedding_scale": 2.0}),
    "speculators DSpark": partial(speculators, kind="dspark"),
    "speculators DSpark on Gemma": partial(speculators, kind="dspark"),
    "speculators DSpark gated, reduced": partial(
        speculators,
        kind="dspark",
        markov_head_type="gated",
        confidence_head_with_markov=False,
        draft_vocab=16,
    ),
    "speculators DSpark rnn": partial(speculators, kind="dspark", markov_head_type="rnn"),
    "speculators DSpark rnn not from anchor": partial(
        speculators, kind="dspark", markov_head_type="rnn", sample_from_anchor=False
    ),
    "speculators DFlash llama config": partial(speculators, kind="dflash", family=LlamaConfig),
    "speculators DFlash from anchor": partial(speculators, kind="dflash", sample_from_anchor=True),
    "speculators sliding": partial(speculators, kind="dflash", layers=MIXED),
    "speculators sliding llama config": partial(
        speculators,
        kind="dflash",
        family=LlamaConfig,
        layers={"sliding_window": 2, "layer_types": ["sliding_attention"] * 2},
    ),
    "speculators sliding non-causal": partial(
        speculators, kind="dspark", layers=MIXED, sliding_window_non_causal=True
    ),
    "speculators DFlash 2": partial(speculators, kind="dflash2"),
    "speculators DFlash 2 sliding": partial(speculators, kind="dflash2", layers=MIXED),
    "SpecForge DFlash": partial(specforge, name="DFlashDraftModel", **MIXED),
    "SpecForge DSpark rank 0": partial(specforge, name="DSparkDraftModel"),
    "SpecForge DSpark on Gemma": partial(
        specforge, name="DSparkDraftModel", nested=MARKOV | {"confidence_head_alpha": 1.0}, **MIXED
    ),
    "SpecForge DSpark rnn": partial(
        specforge,
        name="DSparkDraftModel",
        nested=MARKOV
        | {"markov_head_type": "RNN"}
        | {"enable_confidence_head": True, "confidence_head_with_markov": True},
    ),
    "ModelOpt DFlash on Gemma": partial(modelopt),
    "ModelOpt DFlash causal": partial(modelopt, draft_attention="causal"),
    "ModelOpt DFlash swa and sinks": partial(modelopt, swa_window_size=5, attention_sink=True),
    "ModelOpt DFlash swa over layer_types": partial(
        modelopt, architecture={"layer_types": MIXED["layer_types"]}, swa_window_size=5
    ),
    "ModelOpt DFlash 2": partial(
        modelopt, architecture={"projector_type": "dflash2"} | SELECTOR, attention_sink=True
    ),
    "ModelOpt DSpark": partial(modelopt, architecture=CONFIDENT),
    "ModelOpt DSpark swa causal": partial(
        modelopt, architecture=MARKOV, swa_window_size=4, draft_attention="causal"
    ),
    "ModelOpt DSpark gated": partial(
        modelopt, architecture=CONFIDENT | {"markov_head_type": "gated"}
    ),
    "ModelOpt DSpark rnn": partial(modelopt, architecture=CONFIDENT | {"markov_head_type": "rnn"}),
}


def engine(folder, model=QWEN, **options):
    """With the kind of drafter that the command line would find."""
    target = Target(copy.deepcopy(model))
    config = default_config(target, str(folder)).model_dump() | {"adaptive_draft_len": False}
    return LLM(target, config | options, max_batch_size=2, prefill_chunk_size=4, max_seq_len=64)


def assert_same_drafts(folder, oracle, model=QWEN):
    llm = engine(folder, model, use_rejection_sampling=True)
    records = record_drafts(llm)
    stats = [result.stats for result in llm.generate(PROMPTS, PARAMS)]
    assert 0 < sum(each.accepted for each in stats) < sum(each.drafted for each in stats)
    subset = llm.draft_model.vocabulary.subset
    for sequence, index, drafts in records:
        tokens = drafts.tokens[index]
        logits, confidence = oracle(sequence, tokens.tolist())
        torch.testing.assert_close(drafts.logits[index], logits, atol=1e-4, rtol=0)
        if sequence[: len(PROMPTS[0])] == PROMPTS[0]:
            best = logits.argmax(1)
            assert torch.equal(tokens, best if subset is None else subset.target_ids[best])
        assert (confidence is None) == (llm.draft_model.confidence_head is None)
        if confidence is not None:
            survival = confidence.sigmoid().cumprod(0)
            torch.testing.assert_close(drafts.survival[index], survival, atol=1e-4, rtol=0)
    return llm


def edit(folder, nested=(), **keys):
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"] |= dict(nested)
    (folder / "config.json").write_text(json.dumps(config | keys))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_drafts_equal_the_publishers(case, tmp_path):
    model = GEMMA if "Gemma" in case else QWEN
    llm = assert_same_drafts(tmp_path, CASES[case](tmp_path, model), model)
    is_dspark = "DSpark" in case or case == "speculators sliding non-causal"
    assert llm.worker.config.decoding_type == ("DSpark" if is_dspark else "DFlash")


@pytest.mark.parametrize("case", ["z-lab DFlash 2", "speculators DSpark rnn not from anchor"])
def test_a_tree_node_scores_the_publishers_probability_of_its_path(case, tmp_path):
    oracle = CASES[case](tmp_path, QWEN)
    llm = engine(tmp_path, **TREE, use_ngram_grafts=False)
    records = record_drafts(llm)
    llm.generate(PROMPTS[0], SamplingParams(temperature=1, seed=0, max_tokens=4))
    for sequence, index, drafts in records:
        paths = [[]]
        for token, parent, survival in zip(
            drafts.tokens[index].tolist(),
            drafts.parents[index],
            drafts.survival[index],
            strict=True,
        ):
            paths.append(path := [*paths[parent], token])
            logits, _ = oracle(sequence, [*path, 0, 0][:3])
            expected = logits.softmax(1)[range(len(path)), path].prod()
            assert float(survival) == pytest.approx(float(expected), abs=1e-4)
        assert max(map(len, paths)) > 1


@pytest.mark.parametrize("nested", [{}, SELECTOR])
def test_greedy_steps_are_those_of_z_labs_generation_loop(nested, tmp_path, monkeypatch):
    from dflash import model as theirs

    # With a dozen tokens, a random drafter is right now and then.
    target = tiny_model("qwen3", torch.float32, seed=3, num_hidden_layers=4, vocab_size=12)
    model = z_lab(tmp_path, target, nested, vocab_size=12).model
    monkeypatch.setattr(theirs, "_cuda_time", lambda: 0.0)
    prompt = [3, 1, 4, 1, 5]
    run = theirs.dflash_generate(model, target, torch.tensor([prompt]), 48, None, return_stats=True)
    [result] = engine(tmp_path, target).generate(
        [prompt], SamplingParams(temperature=0, max_tokens=48)
    )
    assert result.token_ids == run.output_ids[0, len(prompt) :].tolist()
    assert result.stats.steps == len(run.acceptance_lengths) < 47


@pytest.mark.parametrize("case", ["SpecForge DSpark rnn", "z-lab DFlash 2"])
def test_the_other_names_that_a_publishers_loader_takes(case, tmp_path):
    def rename(name):
        if name.startswith(("markov_head", "confidence_head")):
            return f"logit_head.{name}"
        return name.replace("_codebook.weight", "_codebook")

    oracle = CASES[case](tmp_path, QWEN)
    edit_tensors(tmp_path, lambda tensors: {rename(name): one for name, one in tensors.items()})
    assert_same_drafts(tmp_path, oracle)


@pytest.mark.parametrize("case", ["z-lab DFlash 2", "SpecForge DSpark rnn"])
def test_tables_over_a_narrower_vocabulary(case, tmp_path):
    oracle = CASES[case](tmp_path, QWEN, vocab_size=VOCAB - 1)

    def padded(sequence, drafts):
        """Their tables have no row for a token of the padding, which we take to be zeros."""
        lookup = torch.nn.functional.embedding

        def forgiving(ids, table, *_):
            return lookup(ids, torch.nn.functional.pad(table, (0, 0, 0, 1)))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.functional, "embedding", forgiving)
            return oracle(sequence, drafts)

    assert_same_drafts(tmp_path, padded)


# No publisher's class reads the keys below. Each test changes a class as vLLM's loader does.


def test_attention_value_scale(tmp_path):
    oracle = z_lab(tmp_path, QWEN, attention_bias=True)
    edit(tmp_path, {"attention_value_scale": 0.6})
    for layer in oracle.model.layers:
        layer.self_attn.v_proj.register_forward_hook(lambda module, rows, values: values * 0.6)
    assert_same_drafts(tmp_path, oracle)


def test_is_neox_style(tmp_path, monkeypatch):
    from dflash import model as theirs
    from transformers.models.gptj.modeling_gptj import rotate_every_two

    oracle = z_lab(tmp_path, QWEN, attention_bias=True, is_neox_style=False)
    monkeypatch.setattr(theirs, "rotate_half", rotate_every_two)
    oracle.model.rotary_emb.register_forward_hook(
        lambda module, inputs, pair: [
            each.chunk(2, -1)[0].repeat_interleave(2, -1) for each in pair
        ]
    )
    assert_same_drafts(tmp_path, oracle)


def test_logit_scale_and_dspark_draft_topk(tmp_path):
    oracle = modelopt(tmp_path, QWEN, MARKOV)
    edit(tmp_path, logit_scale=0.5, dspark_draft_topk=7)
    unbiased = []
    oracle.model.lm_head.register_forward_hook(lambda module, rows, logits: unbiased.append(logits))

    def changed(sequence, drafts):
        logits, _ = oracle(sequence, drafts)
        seventh = unbiased[-1].topk(7).values[:, -1:]
        return (logits * 0.5).masked_fill(unbiased[-1] < seventh, -torch.inf), None

    assert_same_drafts(tmp_path, changed)


def test_mask_embedding(tmp_path):
    oracle, own = z_lab(tmp_path, QWEN), torch.linspace(-1, 1, WIDTH)
    edit_tensors(tmp_path, lambda tensors: tensors | {"mask_embedding": own})

    def substitute(module, arguments, keywords):
        keywords["noise_embedding"][:, 1:] = own

    oracle.model.register_forward_pre_hook(substitute, with_kwargs=True)
    assert_same_drafts(tmp_path, oracle)


LILICORR = {"projector_type": "lilicorr", "lilicorr_vector_eps": 0.1} | {
    f"lilicorr_{key}": 2
    for key in (
        "num_layers",
        "num_heads",
        "mlp_ratio",
        "candidate_topk",
        "factor_dim",
        "logit_scale",
    )
}
LILICORR_LOSS = {"lilicorr_w_ce": 1.0, "lilicorr_w_margin": 0.0, "lilicorr_w_pen": 0.0}
DOMINO = {"projector_type": "domino", "emb_dim": 8, "gru_hidden_dim": 8}


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (partial(speculators, kind="xpress"), "xpress"),
        (partial(specforge, name="DominoDraftModel", nested=DOMINO), "DominoDraftModel"),
        (partial(modelopt, architecture=DOMINO), "domino"),
        (partial(modelopt, architecture=LILICORR, **LILICORR_LOSS), "LiLiCorrDraftModel"),
    ],
)
def test_other_architectures_are_refused_by_name(save, name, tmp_path):
    save(tmp_path, QWEN)
    with pytest.raises(ValueError, match=f"architecture {name}, which isn't supported"):
        engine(tmp_path)
