"""EAGLE-3 and P-EAGLE drafters that their publishers' code built, saved and ran draft alike here.

Each oracle maps the committed tokens and a path of drafts to the next draft's logits, with no
cache. It reads the target's states as its publisher counts the layers.
"""

import copy
import json
from functools import lru_cache

import modelopt.torch.speculative as mtsp
import pytest
import torch
from safetensors.torch import load_file, save_file
from specforge.export.checkpoint_io import apply_legacy_rope_scaling
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from specforge.modeling.draft.peagle import PEagleDraftModel as SpecForgePEagle
from speculators.losses import resolve_loss_config
from speculators.models import peagle
from speculators.models.eagle3 import Eagle3DraftModel
from torch.nn.attention.flex_attention import create_block_mask
from transformers import AutoConfig

from forerun import LLM, SamplingParams
from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.distill import DistillSettings, distill
from forerun.workers.chain import MIN_SCORING_TEMPERATURE
from tests.models import (
    FIXED,
    TREE,
    VOCAB,
    WIDTH,
    acceptance_levels,
    random_prompts,
    tiny_model,
    tiny_tokenizer,
)
from tests.publishers.eagle3_acceptance import load_with_speculators
from tests.references import build_tree, paths_of, record_drafts

DEPTH, MASK = 3, 7
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Another geometry and rotation than the target's.
GEOMETRY = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "rms_norm_eps": 1e-2,
    "max_position_embeddings": 16,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0}
ORIGINAL = {"original_max_position_embeddings": 12}
SLIDING = {"sliding_window": 5, "use_sliding_window": True, "num_hidden_layers": 2}
SLIDING |= {"layer_types": ["sliding_attention"] * 2}
KEPT_TOKENS = torch.arange(VOCAB) % 6 != 2


def geometry(family="llama", rope=(), **keys):
    rope = {"rope_type": "default", "rope_theta": 50.0} | dict(rope)
    return AutoConfig.for_model(family, **GEOMETRY | keys, rope_parameters=rope)


def randomised(module):
    """Publishers start with norms of one and tiny matrices, which would hide a slip."""
    torch.manual_seed(3)
    for weight in module.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(1 + noise / 3 if weight.ndim == 1 else noise * weight.shape[-1] ** -0.5)
    return module.eval()


def vocabulary_maps(reduced):
    t2d = KEPT_TOKENS if reduced else torch.ones(VOCAB, dtype=torch.bool)
    return t2d, t2d.nonzero()[:, 0] - torch.arange(int(t2d.sum()))


def layer_inputs(model, sequence, ids):
    """[1, n, features]. The last layer's output counts as the input of one more."""
    states = _all_layer_inputs(model, tuple(sequence))
    return torch.cat([states[index] for index in ids], dim=2)


@lru_cache(1)
def _all_layer_inputs(model, sequence):
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        states = model(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states
    return [*states[:-1], *last]


def head_outputs(drafter, *arguments, **keywords):
    outputs = []
    with drafter.lm_head.register_forward_hook(lambda *call: outputs.append(call[2][0])):
        drafter(*arguments, **keywords)
    return outputs


@pytest.fixture(scope="module")
def model():
    return tiny_model(dtype=torch.float32, num_hidden_layers=10)


@pytest.fixture(scope="module")
def target(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return Target(str(folder), "float32", "cpu")


def engine(target, folder, **options):
    """As `--drafter` makes it."""
    config = default_config(target, str(folder))
    config = config.model_validate(config.model_dump() | {"max_draft_len": DEPTH} | FIXED | options)
    llm = LLM(target, config, max_batch_size=2, prefill_chunk_size=5, max_seq_len=64)
    return llm, record_drafts(llm)


def check_chains(target, folder, oracle, d2t=None, depth=DEPTH, **options):
    # Rejection sampling keeps the drafts' logits, and when hot it accepts many a random draft.
    llm, records = engine(target, folder, use_rejection_sampling=True, **options)
    levels = set()
    for temperature, max_tokens in [(0, 4), (20, 16)]:
        records.clear()
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=max_tokens)
        results = llm.generate(random_prompts([2, 13], seed=4), params)
        assert len(records) >= 4
        for sequence, index, drafts in records:
            tokens = drafts.tokens[index].tolist()
            for place, token in enumerate(tokens[:depth]):
                expected = oracle(sequence, tokens[:place])
                torch.testing.assert_close(drafts.logits[index, place], expected, atol=1e-4, rtol=0)
                best = expected.argmax()
                assert temperature or token == best + (0 if d2t is None else d2t[best])
        levels |= acceptance_levels(results)
    assert {"zero", "full"} <= levels


def check_trees(target, folder, oracle, d2t):
    llm, records = engine(target, folder, use_ngram_grafts=False, **TREE)
    llm.generate(random_prompts([2, 13], seed=4), SamplingParams(temperature=0, max_tokens=6))
    assert len(records) >= 4
    for sequence, index, drafts in records:

        def children_of(path, sequence=sequence):
            chances, columns = (oracle(sequence, path) / MIN_SCORING_TEMPERATURE).softmax(0).topk(3)
            return dict(zip((columns + d2t[columns]).tolist(), chances.tolist(), strict=True))

        expected = dict(build_tree(children_of, 3, DEPTH, 8))
        paths = paths_of(drafts.tokens[index].tolist(), drafts.parents[index])
        actual = dict(zip(paths, drafts.survival[index].tolist(), strict=True))
        assert actual == pytest.approx(expected, abs=1e-4)


def speculators_drafter(kind, target, folder, layers=(), reduced=True, **keys):
    t2d, d2t = vocabulary_maps(reduced)
    drafter = kind.from_training_args(
        geometry(**dict(layers)),
        t2d,
        d2t,
        **{"norm_before_residual": False} | keys,
        draft_vocab_size=len(d2t),
        verifier_name_or_path=str(target.source),
        draft_attn_impl="eager",
        ttt_steps=DEPTH,
    )
    randomised(drafter).save_pretrained(folder)
    return drafter


def speculators_oracle(model, drafter):
    def oracle(sequence, path):
        # Its training unrolls from every row, on the tokens that follow. The path stands there.
        features = layer_inputs(model, sequence, drafter.target_layer_ids)
        features = torch.nn.functional.pad(features, (0, 0, 0, len(path)))
        tokens = torch.tensor([sequence[1:] + path])
        steps = head_outputs(drafter, features, tokens, tokens * 0, ttt_steps=len(path) + 1)
        return steps[-1][len(sequence) - 2]

    return oracle


SPECULATORS = {
    "EAGLE-3": {},
    "the whole vocabulary": {"reduced": False},
    "EAGLE-3.1": {"fc_norm": True, "norm_output": True},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "four layer ids, out of order": {"target_layer_ids": [10, 0, 6, 3]},
    "qwen3": {"layers": {"family": "qwen3", "num_hidden_layers": 2}},
    "biases": {"layers": {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 2}},
    "hidden_act": {"layers": {"hidden_act": "gelu_pytorch_tanh"}},
    "llama3": {"layers": {"rope": LLAMA3 | ORIGINAL}},
    "yarn": {"layers": {"rope": YARN | ORIGINAL}},
}


@pytest.mark.parametrize("case", SPECULATORS)
def test_speculators(case, model, target, tmp_path):
    drafter = speculators_drafter(Eagle3DraftModel, target, tmp_path, **SPECULATORS[case])
    check_chains(target, tmp_path, speculators_oracle(model, drafter), drafter.d2t)


def test_speculators_as_a_tree(model, target, tmp_path):
    drafter = speculators_drafter(Eagle3DraftModel, target, tmp_path, {"num_hidden_layers": 2})
    check_trees(target, tmp_path, speculators_oracle(model, drafter), drafter.d2t)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_speculators_with_a_sliding_window(family, model, target, tmp_path):
    drafter = speculators_drafter(Eagle3DraftModel, target, tmp_path, SLIDING | {"family": family})
    check_chains(target, tmp_path, speculators_oracle(model, drafter), drafter.d2t, depth=1)


def test_what_distill_writes_drafts_alike_under_speculators(tmp_path, monkeypatch):
    model = tiny_model(dtype=torch.float32, num_hidden_layers=10, vocab_size=257)
    model.save_pretrained(tmp_path / "target")
    monkeypatch.chdir(tmp_path)  # speculators opens the target, which is named without its path
    target = Target("target", "float32", "cpu")
    sizes = {"num_prompts": 8, "max_tokens": 12, "epochs": 2, "draft_vocab_size": 200}
    settings, folder = DistillSettings(method="eagle3", **sizes), tmp_path / "drafter"
    with torch.enable_grad():
        distill(target, tiny_tokenizer(), folder, tmp_path / "work", settings)
    drafter = load_with_speculators(folder)
    check_chains(target, folder, speculators_oracle(model, drafter), drafter.d2t)

    # SGLang reads the flat keys, as SpecForge's class does.
    theirs = LlamaForCausalLMEagle3(config := AutoConfig.from_pretrained(folder))
    tensors = load_file(folder / "model.safetensors")
    theirs.load_state_dict({k.replace("layers.0", "midlayer"): v for k, v in tensors.items()})
    oracle = specforge_oracle(model, theirs, config.eagle_config[LAYER_IDS])
    check_chains(target, folder, oracle, drafter.d2t, depth=1)


P_EAGLE = {
    "one layer": {},
    "its trainer's defaults": {
        "layers": SLIDING,
        **dict.fromkeys(["norm_before_fc", "norm_output", "norm_before_residual"], True),
    },
    "fc_norm": {"fc_norm": True, "layers": {"family": "qwen3", "num_hidden_layers": 3}},
}


@pytest.mark.parametrize("case", P_EAGLE)
def test_speculators_p_eagle(case, model, target, tmp_path, monkeypatch):
    kind = peagle.PEagleDraftModel
    drafter = speculators_drafter(kind, target, tmp_path, mask_token_id=MASK, **P_EAGLE[case])
    loss = resolve_loss_config("kl_div", "eager")

    def oracle(sequence, path):
        # Its training samples the anchors of its mask rows. Ours all follow the last real row.
        rows, masks = len(sequence) - 1, len(path)
        places = torch.arange(rows + masks)
        anchors = places.clamp(max=rows - 1)
        sampled = anchors, places - anchors
        monkeypatch.setattr(peagle.core, "generate_cod_sample_indices", lambda **_: sampled)
        features = layer_inputs(model, sequence, drafter.target_layer_ids)
        features = torch.nn.functional.pad(features, (0, 0, 0, masks))
        tokens = torch.tensor([sequence[1:] + path])
        labels = {"verifier_last_hidden_states": features[..., :WIDTH], "loss_config": loss}
        return head_outputs(drafter, features, tokens, tokens * 0, **labels)[0][-1]

    check_chains(target, tmp_path, oracle, drafter.d2t)
    check_trees(target, tmp_path, oracle, drafter.d2t)


def specforge_drafter(kind, folder, reduced=True, has_embedding=True, **keys):
    t2d, d2t = vocabulary_maps(reduced)
    drafter = randomised(kind(geometry(draft_vocab_size=len(d2t), **keys)))
    drafter.t2d, drafter.d2t = t2d, d2t
    tensors = {k: v for k, v in drafter.state_dict().items() if has_embedding or "embed" not in k}
    drafter.save_pretrained(folder, state_dict=tensors)
    apply_legacy_rope_scaling(str(folder))
    return drafter


def specforge_oracle(model, drafter, outputs=(1, 4, 6), embed=None):
    def oracle(sequence, path):
        features = layer_inputs(model, sequence, [layer + 1 for layer in outputs])
        hidden = drafter.project_hidden_states(features)
        for depth in range(len(path) + 1):
            tokens = torch.tensor([sequence[1:] + path[:depth]])
            positions = torch.arange(tokens.shape[1])[None]
            mask = torch.full((1, 1, *[tokens.shape[1]] * 2), -torch.inf).triu(1)
            embedded = (embed or drafter.embed_input_ids)(tokens)
            last = drafter.backbone(embedded, hidden, None, mask, positions)[:, -1:]
            hidden = torch.cat([hidden, last], dim=1)
        return drafter.compute_logits(last)[0, 0]

    return oracle


SPECFORGE = {
    "EAGLE-3": {},
    "the whole vocabulary": {"reduced": False},
    "no embedding": {"has_embedding": False},
    "fc_norm": {"fc_norm": True},
    "layer ids": {"eagle_config": {LAYER_IDS: [0, 5, 9], "use_aux_hidden_state": True}},
    "target_hidden_size": {"hidden_size": 24, "target_hidden_size": WIDTH},
    "linear": {"rope": {"rope_type": "linear", "factor": 3.0}},
    "llama3": {"rope": LLAMA3 | ORIGINAL},
    "yarn": {"rope": YARN | ORIGINAL | {"mscale": 1.0, "mscale_all_dim": 0.5}},
}


@pytest.mark.parametrize("case", SPECFORGE)
def test_specforge(case, model, target, tmp_path):
    keys = SPECFORGE[case]
    drafter = specforge_drafter(LlamaForCausalLMEagle3, tmp_path, **keys)
    layers = keys.get("eagle_config", {LAYER_IDS: (1, 4, 6)})[LAYER_IDS]
    embed = None if keys.get("has_embedding", True) else model.get_input_embeddings()
    check_chains(target, tmp_path, specforge_oracle(model, drafter, layers, embed), drafter.d2t)


def test_safeailabs_files_are_specforges_under_a_plain_llama_config(model, target, tmp_path):
    drafter = specforge_drafter(LlamaForCausalLMEagle3, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLM"], "rope_parameters": None, "rope_theta": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    oracle = specforge_oracle(model, drafter, (0, 2, 8))
    check_chains(target, tmp_path, oracle, drafter.d2t, eagle3_layers_to_capture=[8, 0, 2])


def test_sglangs_older_names_for_fc_norm(model, target, tmp_path):
    drafter = specforge_drafter(LlamaForCausalLMEagle3, tmp_path, fc_norm=True)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(config.read_text().replace("fc_norm", "use_aux_norm"))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    for index, name in enumerate(["low", "mid", "high"]):
        tensors[f"aux_norm_{name}.weight"] = tensors.pop(f"fc_norm.{index}.weight")
    save_file(tensors, weights)
    check_chains(target, tmp_path, specforge_oracle(model, drafter), drafter.d2t)


def test_specforges_p_eagle(model, target, tmp_path):
    keys = {"num_hidden_layers": 2, "norm_before_residual": True, "ptd_token_id": MASK}
    drafter = specforge_drafter(SpecForgePEagle, tmp_path, **keys)

    def oracle(sequence, path):
        masks = drafter.mask_hidden.expand(-1, len(path), -1)
        features = torch.cat([layer_inputs(model, sequence, (2, 5, 7)), masks], dim=1)
        embedded = drafter.embed_input_ids(torch.tensor([sequence[1:] + [MASK] * len(path)]))
        rows = features.shape[1]
        causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, rows, rows, "cpu")
        return drafter.lm_head(drafter(features, embedded, causal, torch.arange(rows)[None]))[0, -1]

    check_chains(target, tmp_path, oracle, drafter.d2t)


MODELOPT = {
    "the target's head": {},
    "a head of its own": {"has_lm_head": True},
    "a reduced vocabulary": {"draft_vocab_size": int(KEPT_TOKENS.sum())},
    "two layers, and two ids out of order": {"num_hidden_layers": 2, LAYER_IDS: [9, 2]},
    "its export's YaRN": {},
    "llama3": {"rope_scaling": LLAMA3 | ORIGINAL | {"rope_theta": 50.0}},
}


@pytest.mark.parametrize("case", MODELOPT)
def test_modelopt(case, model, target, tmp_path):
    architecture = GEOMETRY | {"rope_theta": 50.0, "rope_scaling": {"rope_type": "default"}}
    options = {"eagle_architecture_config": copy.deepcopy(architecture | MODELOPT[case])}
    if case != "its export's YaRN":
        options["eagle_export_rope_scaling"] = {}
    both = mtsp.convert(copy.deepcopy(model), [("eagle", options)])
    drafter = randomised(both.eagle_module.float())
    if hasattr(drafter, "d2t"):
        drafter.d2t = vocabulary_maps(reduced=True)[1]
    both.get_exporter().export(tmp_path)
    drafter._maybe_init_rope()
    if case == "its export's YaRN":  # which it adds for serving, and doesn't train with
        drafter.rotary_emb = type(drafter.rotary_emb)(AutoConfig.from_pretrained(tmp_path))

    def oracle(sequence, path):
        both.model(torch.tensor([sequence[:-1]]))
        hidden = drafter.fc(both.pop_and_gather_aux_hiddens())
        for depth in range(len(path) + 1):
            embedded = both.get_input_embeddings()(torch.tensor([sequence[1:] + path[:depth]]))
            mask = torch.full((1, 1, *[embedded.shape[1]] * 2), -torch.inf).triu(1)
            _, states, logits, _ = both._eagle_forward(hidden, embedded, mask, None)
            hidden = torch.cat([hidden, states[:, -1:]], dim=1)
        return logits[0, -1]

    check_chains(target, tmp_path, oracle, getattr(drafter, "d2t", None))
