import copy
import itertools

import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.host import DraftPlan
from forerun.models import packing
from forerun.models.fusion import FUSED_FAMILIES, FusedLayer, fuse_norms, speed_up
from tests.models import CONFIGS, dspark_drafter, mtp_drafter, random_prompts, tiny_model
from tests.references import record_drafts

PROMPTS = random_prompts([19, 3])
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
}
MODELS = [
    *((family, {}) for family in ("llama", "mistral", "qwen2", "qwen3")),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    ("llama", {"hidden_act": "gelu"}),
    ("qwen2", SLIDING),
    ("qwen3", SLIDING),
    ("mixtral", EXPERTS | {"sliding_window": 4}),
    ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 16, "mlp_only_layers": [0]}),
]


def count_fused(model):
    return sum(isinstance(module, FusedLayer) for module in model.modules())


def check_equals_transformers(model, target):
    results = LLM(target).generate(PROMPTS, PARAMS)
    for prompt, result in zip(PROMPTS, results, strict=True):
        tokens = torch.tensor([prompt + result.token_ids], device=model.device)
        logprobs = model(tokens[:, :-1]).logits[0, len(prompt) - 1 :].log_softmax(1).max(1)
        assert result.token_ids == logprobs.indices.tolist()
        ours = [each.logprob for each in result.logprobs]
        assert ours == pytest.approx(logprobs.values.tolist(), abs=1e-4)


def test_every_fused_family_is_compared():
    assert {family for family, _ in MODELS} == set(FUSED_FAMILIES)


@pytest.mark.parametrize("layout", ["packed", "joined", "apart"])
@pytest.mark.parametrize(("family", "options"), MODELS)
def test_fused_layers_equal_transformers(family, options, layout, native_device, monkeypatch):
    if layout == "packed":
        monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)
    model = tiny_model(family, torch.float32, **options).to(native_device)
    target = Target(copy.deepcopy(model), share_weights=layout != "joined")
    assert count_fused(target.model) == 2
    assert target.model.state_dict().keys() == model.state_dict().keys()
    check_equals_transformers(model, target)


def test_joined_weights_are_held_once_and_can_be_replaced():
    given_up, other = (tiny_model("qwen2", torch.float32, seed) for seed in (0, 1))
    target = Target(given_up, share_weights=False)
    attention = target.decoder.layers[0].self_attn
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({part.weight.untyped_storage().data_ptr() for part in parts}) == 1
    assert given_up.device.type == "meta"
    LLM(target).update_weights(other.state_dict())
    check_equals_transformers(other, target)


def test_a_shared_model_keeps_its_weights_where_they_are():
    model = tiny_model(dtype=torch.float32)
    target = Target(model)
    pairs = zip(model.parameters(), target.model.parameters(), strict=True)
    assert all(theirs.data_ptr() == ours.data_ptr() for theirs, ours in pairs)
    assert count_fused(model) == 0


class Doubled(torch.nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


@pytest.mark.parametrize("change", ["hook", "subclass"])
def test_a_layer_that_was_altered_runs_as_it_is(change):
    model = tiny_model(dtype=torch.float32)
    altered = model.model.layers[0].self_attn.v_proj
    if change == "hook":
        altered.register_forward_hook(lambda module, inputs, output: 2 * output)
    else:
        altered.__class__ = Doubled
    target = Target(model)
    assert count_fused(target.model) == 1
    check_equals_transformers(model, target)


@pytest.mark.parametrize("worker", ["tree", "vanilla", "dspark"])
def test_a_fused_drafter_drafts_the_same(worker):
    target = Target(tiny_model(dtype=torch.float32))
    drafts = []
    for is_fused in (False, True):
        drafter = (dspark_drafter if worker == "dspark" else mtp_drafter)(target)
        if is_fused:
            speed_up(drafter)
        assert bool(count_fused(drafter)) == is_fused
        llm = LLM(target, CONFIGS[worker], draft_model=drafter)
        # Below full depth, a fused layer only fills its cache.
        depths = itertools.cycle([0, 1, 3, 3])
        llm.core.speculator.draft_scheduler.plan = lambda batch, depths=depths: DraftPlan(
            next(depths), None
        )
        records = record_drafts(llm)
        llm.generate(PROMPTS, PARAMS)
        drafts.append([(each.tokens[i], each.survival[i]) for _, i, each in records])
    torch.testing.assert_close(*drafts)


@pytest.mark.parametrize(
    ("norm_type", "fuses"), [(DeepseekV3RMSNorm, True), (Gemma2RMSNorm, False)]
)
def test_a_norm_is_fused_if_it_computes_what_llamas_does(norm_type, fuses, device, no_grad):
    norm, rows = norm_type(32, 0.1).to(device), torch.randn(1, 3, 32, device=device)
    norm.weight.normal_()
    expected = norm(rows)
    fuse_norms(norm)
    assert ("forward" in vars(norm)) == fuses
    torch.testing.assert_close(norm(rows), expected)


@pytest.mark.parametrize(
    ("rope", "has_table"), [(YARN, True), (YARN | {"rope_type": "dynamic"}, False)]
)
def test_rotations_come_from_a_table_that_follows_the_frequencies(rope, has_table, no_grad):
    model = tiny_model(dtype=torch.float32, rope_parameters=dict(rope))
    llm, inputs = LLM(model), (torch.empty(0), torch.tensor([[0, 7, 255]]))
    rotary = llm.target.decoder.rotary_emb
    assert hasattr(rotary, "table") == has_table
    for _ in range(2):
        torch.testing.assert_close(rotary(*inputs), model.model.rotary_emb(*inputs))
        model.model.rotary_emb.inv_freq *= 2
        llm.update_weights()
