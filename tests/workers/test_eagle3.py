"""EAGLE-3 and P-EAGLE lose nothing and conform. tests/publishers/ checks their drafts."""

import itertools
import json
import re
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from forerun import LLM, Eagle3DecodingConfig, SamplingParams, get_spec_worker, load_decoding_config
from forerun.checkpoints.drafter import default_config, load_drafter
from forerun.checkpoints.target import Target
from forerun.distill import DistillSettings, distill
from forerun.host import DraftPlan
from forerun.testing import (
    Reference,
    Subject,
    check_drafts,
    check_failures,
    check_no_read_back,
    check_slot_isolation,
    check_undeclared_fields,
)
from forerun.testing.probes import capture_on_cpu
from tests.models import (
    FIXED,
    TREE,
    VOCAB,
    WIDTH,
    acceptance_levels,
    random_prompts,
    tiny_model,
    tiny_tokenizer,
    token_ids,
)
from tests.references import record_drafts

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
CONFIG = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "norm_output": True,
    "eagle_config": {LAYER_IDS: [-1, 0, 1]},
}
SHAPES = {"chain": {}, "tree": TREE}
KINDS = list(itertools.product(["eagle3", "p-eagle"], SHAPES))
PROMPTS = random_prompts([1, 21, 2, 9, 14, 3, 5, 8], seed=1)
PARAMS = [
    *[SamplingParams(temperature=0, max_tokens=16)] * 4,
    SamplingParams(temperature=0, max_tokens=20, repetition_penalty=1.1),
    SamplingParams(temperature=0.7, seed=1, max_tokens=24, top_p=0.9),
    SamplingParams(temperature=1.5, seed=2, max_tokens=24, frequency_penalty=0.2),
    SamplingParams(temperature=8, seed=3, max_tokens=24),
]


def checkpoint(kind="eagle3"):
    """Its attention passes on each row's own token, so that it is right often but not always."""
    square, wide, norm = (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (WIDTH,)
    shapes = {"fc.weight": (WIDTH, 3 * WIDTH), "norm.weight": norm}
    for index, inputs in enumerate([wide, square]):
        layer = {f"self_attn.{name}_proj": inputs for name in "qkv"} | {"self_attn.o_proj": square}
        layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (24, WIDTH))
        layer |= {"mlp.down_proj": (WIDTH, 24), "post_attention_layernorm": norm}
        layer |= dict.fromkeys(["input_layernorm", "hidden_norm"][: 2 - index], norm)
        shapes |= {f"layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(shape, generator=generator) / 10 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    for name, scale in {"q": 2, "k": 2, "v": 4, "o": 4}.items():
        tensors[f"layers.0.self_attn.{name}_proj.weight"][:, :WIDTH] += scale * torch.eye(WIDTH)
    if kind == "eagle3":
        return CONFIG, tensors
    tensors["mask_hidden"] = torch.randn(1, 1, 3 * WIDTH, generator=generator)
    tensors["embed_tokens.weight"] = tiny_model().get_input_embeddings().weight.detach() + 0.1
    return CONFIG | {"pard_token": 5}, tensors


def save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def settings(folder=None, shape="chain", **options):
    options = {"max_draft_len": 3} | FIXED | SHAPES[shape] | options
    return Eagle3DecodingConfig(speculative_model=folder, **options)


@pytest.fixture(scope="module")
def target():
    return Target(tiny_model(), device="cpu")


@pytest.fixture(scope="module")
def plain(target):
    return token_ids(LLM(target).generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(("kind", "shape"), KINDS)
def test_output_equals_plain_decoding(kind, shape, target, plain, tmp_path):
    config = settings(save(tmp_path, *checkpoint(kind)), shape)
    llm = LLM(target, config, max_batch_size=3, prefill_chunk_size=5)
    results = llm.generate(PROMPTS, PARAMS)
    assert token_ids(results) == plain
    assert acceptance_levels(results) == {"zero", "partial", "full"}
    if kind == "eagle3":  # mask rows know no token, so only shared noise makes them right
        assert "full" in acceptance_levels(results[:5])


@pytest.mark.parametrize(("kind", "shape"), KINDS)
def test_drafts_are_unchanged_by_graphs_pauses_and_shared_prefixes(kind, shape, target, tmp_path):
    config = settings(save(tmp_path, *checkpoint(kind)), shape, use_ngram_grafts=False)
    prompts = [PROMPTS[1], [*PROMPTS[1][:17], 3], PROMPTS[3]]
    params = SamplingParams(temperature=0, max_tokens=20)

    def drafts_of(llm):
        texts, found = {}, {}

        def note(update):
            texts.setdefault(update.request_id, tuple(update.request_id.prompt_token_ids))
            texts[update.request_id] += tuple(update.new_tokens)
            if update.next_drafts:
                found[texts[update.request_id]] = update.next_drafts

        with llm.watch(note):
            return llm.generate(prompts, params), found

    busy = LLM(target, config, max_seq_len=48, prefill_chunk_size=7)
    busy.core.runner.use_graphs(capture_on_cpu)
    busy.generate(prompts[0], SamplingParams(max_tokens=1))
    plans = itertools.cycle([(3, None)] * 3 + [(0, 0)] * 3)
    busy.core.speculator.draft_scheduler.plan = lambda batch: DraftPlan(*next(plans))
    results, found = drafts_of(busy)
    assert results[1].stats.cached_prompt_tokens == 16
    assert len(busy.core.runner.graphs) > 0
    assert len(found) > 10

    prompts, params = (
        [list(text[:-1]) for text in found],
        params.model_copy(update={"max_tokens": 1}),
    )
    assert drafts_of(LLM(target, config, prefix_caching=False))[1] == found


@pytest.mark.parametrize(("kind", "shape"), [("eagle3", "tree"), ("p-eagle", "chain")])
def test_the_conformance_kit_passes(kind, shape, target, tmp_path):
    model = tiny_model()
    reference = Reference((model.config.to_dict(), model.state_dict()), checkpoint(kind))
    drafter = load_drafter(save(tmp_path, *checkpoint(kind)), target)

    def run(worker, prompts, params):
        llm = LLM(target, worker, draft_model=drafter, max_batch_size=3, prefill_chunk_size=8)
        return token_ids(llm.generate(prompts, params))

    worker = get_spec_worker(settings(shape=shape, max_draft_len=2).resolve_for(drafter))
    check_drafts(Subject(worker, run, VOCAB, reference))
    for check in (check_undeclared_fields, check_no_read_back, check_slot_isolation):
        check(Subject(worker, reference, VOCAB))
    if kind == "p-eagle":  # a tree's step has too many operations to fail at each in turn
        check_failures(Subject(worker, reference, VOCAB))


@pytest.mark.parametrize(("kind", "shape"), [("eagle3", "tree"), ("p-eagle", "chain")])
def test_fused_layers_draft_as_unfused_ones_do(kind, shape, target, native_device, tmp_path):
    config, drafted = settings(save(tmp_path, *checkpoint(kind)), shape), []
    for each in (target, Target(tiny_model(dtype=torch.float32), device=native_device)):
        llm, updates = LLM(each, config, max_batch_size=2, max_seq_len=48), []
        with llm.watch(updates.append):
            llm.generate(PROMPTS[1], SamplingParams(temperature=0, max_tokens=10))
        drafted.append([update.next_drafts for update in updates[:3]])
    assert all(hasattr(layer.wrapped, "fused") for layer in llm.draft_model.layers)
    assert drafted[0] == drafted[1]


def first_logits(target, folder, config, tensors, **options):
    llm = LLM(
        target, settings(save(folder, config, tensors), use_rejection_sampling=True, **options)
    )
    records = record_drafts(llm)
    llm.generate(PROMPTS[3], SamplingParams(temperature=0, max_tokens=1))
    return records[0][2].logits[0]


def test_logit_scale_multiplies_the_logits(target, tmp_path):
    config, tensors = checkpoint()
    usual = first_logits(target, tmp_path, config, tensors)
    scaled = first_logits(target, tmp_path, config | {"logit_scale": 0.25}, tensors)
    torch.testing.assert_close(scaled, usual / 4)


def test_without_aux_states_the_input_is_the_final_state(target, tmp_path):
    config, tensors = checkpoint()
    identity = tensors | {"fc.weight": torch.eye(WIDTH)}
    one_layer = config | {"eagle_config": {LAYER_IDS: [0]}}
    expected = first_logits(target, tmp_path, one_layer, identity, eagle3_layers_to_capture=[-1])
    assert not torch.allclose(first_logits(target, tmp_path, one_layer, identity), expected)
    del tensors["fc.weight"]
    config = config | {"eagle_config": {"use_aux_hidden_state": False}}
    torch.testing.assert_close(first_logits(target, tmp_path, config, tensors), expected)


def test_a_drafter_may_lack_the_targets_padding(tmp_path):
    padded = Target(tiny_model(vocab_size=VOCAB + 16), device="cpu")
    prompts = random_prompts([9, 4], vocab=VOCAB + 16)
    llm = LLM(padded, settings(save(tmp_path, *checkpoint("p-eagle")), "tree"))
    results = llm.generate(prompts, PARAMS[0])
    assert token_ids(results) == token_ids(LLM(padded).generate(prompts, PARAMS[0]))
    assert max(results[0].token_ids) >= VOCAB


@pytest.mark.parametrize(
    ("target_keys", "keys", "layers"),
    [
        ({}, {}, (1, 9, 16)),
        ({}, {LAYER_IDS: [20, 2, 0]}, (19, 1, -1)),
        ({}, {"eagle_config": {"layer_ids": [3, 4, 5]}}, (2, 3, 4)),
        ({}, {"eagle_config": {LAYER_IDS: [2, 10, 17]}}, (2, 10, 17)),
        ({"kv_lora_rank": 8}, {"eagle_config": {LAYER_IDS: [2, 10, 17]}}, (1, 9, 16)),
        ({"kv_lora_rank": 8}, {"eagle_config": {LAYER_IDS: [1, 9, 16]}}, (1, 9, 16)),
    ],
)
def test_layer_ids_are_read_as_their_place_implies(target_keys, keys, layers, tmp_path):
    deep = Target(tiny_model(num_hidden_layers=20, **target_keys), device="cpu")
    config, tensors = checkpoint()
    folder = save(tmp_path, config | {"eagle_config": None} | keys, tensors)
    assert load_drafter(folder, deep).wiring.feature_layers == layers


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm=True"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step=4"),
        ({"eagle_config": {"next_layer_regular": False}}, "next_layer_regular=False"),
        ({"kv_lora_rank": 512}, "kv_lora_rank=512"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"model_type": "gemma3_text"}, "model_type 'gemma3_text'"),
        ({"target_hidden_size": 64}, "hidden size is 64, not 32"),
        ({"vocab_size": 5000}, "vocabulary is 5000, not 48"),
        ({"eagle_config": None}, r"reads layers \[1, 0, -2\] of a target with 2"),
        ({"num_attention_heads": None}, "has no 'num_attention_heads'"),
        ({"speculators_model_type": "peagle"}, "has no 'mask_token_id'"),
        ({"speculators_model_type": "peagle", "mask_token_id": 48}, "mask_token_id 48"),
        ({"fc_norm": True}, "fc_norm.0.weight is missing"),
        ({"draft_vocab_size": 40}, "d2t is missing"),
    ],
)
def test_what_would_draft_wrongly_is_refused_by_name(keys, cause, target, tmp_path):
    config, tensors = checkpoint()
    with pytest.raises(ValueError, match=cause):
        load_drafter(save(tmp_path, config | keys, tensors), target)


def test_tensorrt_llms_options_carry_over(target, tmp_path):
    options = {"decoding_type": "Eagle", "eagle3_one_model": True, "max_draft_len": 2}
    options |= {"speculative_model_dir": save(tmp_path, *checkpoint())}
    llm = LLM(target, load_decoding_config(options | {"eagle3_layers_to_capture": {1, -1, 0}}))
    assert llm.core.speculator.needs.feature_layers == (0, 1, "final")
    for layers, cause in [([0, 1, 1], "reads 3 layers"), ([0, 1, 2], "layer 2, but .* has 2")]:
        with pytest.raises(ValueError, match=cause):
            LLM(target, options | {"eagle3_layers_to_capture": layers})


def test_a_pickle_is_refused_with_a_command_that_converts_it(target, tmp_path):
    config, tensors = checkpoint()
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(
        tensors | {"fc.weight": tensors["fc.weight"].T.contiguous().T},
        tmp_path / "pytorch_model.bin",
    )
    with pytest.raises(FileNotFoundError, match=r"only pytorch_model\.bin") as caught:
        default_config(target, str(tmp_path))
    command = shlex.split(re.search("python -c .*", str(caught.value))[0])
    subprocess.run([sys.executable, *command[1:]], cwd=tmp_path, check=True)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors)
    assert isinstance(default_config(target, str(tmp_path)), Eagle3DecodingConfig)


def test_distill_writes_a_folder_that_the_command_line_recognises(tmp_path):
    target = Target(
        tiny_model(dtype=torch.bfloat16, vocab_size=257, num_hidden_layers=3), device="cpu"
    )
    sizes = DistillSettings(
        method="eagle3", num_prompts=2, max_tokens=6, epochs=1, draft_vocab_size=99
    )
    arguments = tiny_tokenizer(), tmp_path / "out", tmp_path / "work", sizes
    distill(target, *arguments)
    with pytest.raises(ValueError, match=r"holds a drafter.*--overwrite"):
        distill(target, *arguments)
    llm = LLM(target, default_config(target, str(tmp_path / "out")))
    assert llm.core.speculator.needs.feature_layers == (-1, 0, 1)
    assert len(llm.draft_model.vocabulary.subset.target_ids) == 99
    with pytest.raises(ValueError, match="reads three of its layers, and it has only 2"):
        distill(Target(tiny_model(), device="cpu"), *arguments, overwrite=True)


@pytest.mark.demo_model
def test_a_head_fitted_to_a_few_answers_of_the_demo_model_drafts_them(tmp_path):
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Count from 1 to 20."] * 3
    target, tokenizer = Target(name, "float32", "cpu"), AutoTokenizer.from_pretrained(name)
    sizes = {"num_prompts": 3, "max_tokens": 12, "epochs": 12, "draft_vocab_size": 256}
    folder, sizes = tmp_path / "out", DistillSettings(method="eagle3", **sizes)
    distill(target, tokenizer, folder, tmp_path / "work", sizes, questions)
    params, chat = (
        SamplingParams(temperature=0, max_tokens=12),
        [{"role": "user", "content": questions[0]}],
    )
    options = {"tokenizer": tokenizer, "max_batch_size": 1, "max_seq_len": 64}
    drafted, expected = (
        LLM(target, config, **options).chat(chat, params)[0] for config in (settings(folder), None)
    )
    assert drafted.token_ids == expected.token_ids
    assert drafted.stats.tokens_per_step > 1.5
