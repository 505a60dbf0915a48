"""Whose weights an engine runs on, how often it holds them, and what it makes of changes."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.models import packing
from forerun.models.packing import PackedWeight
from tests.models import CONFIGS, mtp_drafter, random_prompts, tiny_model, transformers_greedy

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct"
(PROMPT,) = random_prompts([40])
GREEDY = SamplingParams(temperature=0, max_tokens=10)


@pytest.fixture(autouse=True)
def pack_everything(monkeypatch):
    monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)


def new_model(seed=0, **options):
    return tiny_model(dtype=torch.float32, seed=seed, **options)


def answer(llm):
    return llm.generate(PROMPT, GREEDY)[0].token_ids


def expected(model):
    return transformers_greedy(model, PROMPT, 10)


def with_lora(model, seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "down_proj"])
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True, "attention_bias": True}])
def test_our_own_weights_are_held_once_and_can_be_read_and_replaced(options, tmp_path):
    model, other = new_model(**options), new_model(5, **options)
    other.model.norm.weight.data *= -1  # a tied model only repeats its last token
    model.save_pretrained(tmp_path)
    target = Target(tmp_path, device="cpu")
    dense = {name for name, w in target.model.named_parameters() if type(w) is not PackedWeight}
    assert {name for name in dense if "norm" not in name and "bias" not in name} == {
        "model.embed_tokens.weight"
    }
    torch.testing.assert_close(target.model.state_dict(), model.state_dict(), atol=0, rtol=0)

    drafter = mtp_drafter(target, token_ids=torch.arange(3, 40))
    llm, sibling = LLM(target, CONFIGS["eagle"], draft_model=drafter), LLM(target)
    assert answer(llm) == answer(sibling) == expected(model)
    sibling.update_weights(other.state_dict())
    assert answer(llm) == answer(sibling) == expected(other) != expected(model)
    assert torch.equal(drafter.vocabulary.head.weight, other.lm_head.weight[3:40])


@pytest.mark.usefixtures("no_grad")
def test_a_packed_weight_takes_writes_in_place():
    model = new_model()
    target = Target(copy.deepcopy(model), share_weights=False)
    for each in (model, target.model):
        attention = each.model.layers[0].self_attn
        attention.k_proj.weight.data *= -2
        attention.v_proj.weight[3:9] = 0.5
        attention.o_proj.weight.add_(0.1)
    torch.testing.assert_close(target.model.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert answer(LLM(target)) == expected(model)


def test_an_update_reaches_an_engine_that_cast_the_model():
    model, other = tiny_model(), tiny_model(seed=5)
    llm = LLM(model, dtype="float32")
    before = answer(llm)
    model.load_state_dict(other.state_dict())
    assert answer(llm) == before
    llm.update_weights()
    assert answer(llm) == expected(other) != before


@pytest.mark.parametrize("how", ["tensors", "data", "optimiser"])
def test_every_engine_on_a_model_follows_an_update(how):
    model, other = new_model(), new_model(5)
    first, second, idle = LLM(model), LLM(model), Target(model)
    before = answer(second)
    if how == "tensors":
        first.update_weights(other.state_dict())
    elif how == "data":
        for weight, new in zip(model.parameters(), other.parameters(), strict=True):
            weight.data.copy_(new)
        first.update_weights()
    else:
        for weight, new in zip(model.parameters(), other.parameters(), strict=True):
            weight.grad = (weight - new).detach()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert answer(second) == answer(first) == answer(LLM(idle)) == expected(other) != before


@pytest.mark.parametrize("change", ["merge", "assign"])
def test_an_update_refuses_what_new_values_cant_make_up_for(change):
    model = with_lora(new_model())
    llm = LLM(model)
    if change == "merge":
        model.merge_adapter()
    else:
        model.load_state_dict(with_lora(new_model(5)).state_dict(), assign=True)
    with pytest.raises(ValueError, match="needs a new LLM"):
        llm.update_weights()


def compile_in_parts(model):
    model.model.layers[0] = torch.compile(model.model.layers[0])
    model.forward = torch.compile(model.forward)
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, compile_in_parts])
@pytest.mark.parametrize("has_lora", [False, True])
def test_wrapped_models_run_and_take_their_own_state_dicts(wrap, has_lora):
    def make(seed):
        model = with_lora(new_model(seed), seed) if has_lora else new_model(seed)
        tokens = expected(model)
        if wrap is compile_in_parts:
            wrap(model.get_base_model() if has_lora else model)
            return model, tokens
        return wrap(model), tokens

    (model, tokens), (other, other_tokens) = make(0), make(5)
    llm = LLM(model, CONFIGS["ngram"])
    assert answer(llm) == tokens
    llm.update_weights(other.state_dict())
    assert answer(llm) == other_tokens != tokens


def test_wrappers_that_change_the_input_or_the_output_are_refused():
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="prompt and prefix tuning"):
        LLM(peft.get_peft_model(new_model(), tuning))
    with pytest.raises(TypeError, match="not a Sequential"):
        LLM(torch.nn.Sequential(new_model()))


def test_a_forward_that_was_replaced_on_the_class_runs(monkeypatch):
    model = new_model()
    before, mlp = expected(model), type(model.model.layers[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, rows: -3 * forward(self, rows))
    assert answer(LLM(model)) == expected(model) != before


def test_engines_on_one_target_keep_their_own_features():
    target = Target(new_model())
    drafter, prompts = mtp_drafter(target), random_prompts([9, 30])

    def run(prompt):
        llm = LLM(target, CONFIGS["eagle"], draft_model=drafter)
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=60))
        return result.token_ids, result.stats.accepted

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, prompts)) == [run(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        ({"factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"factor": 4.0}, 128),
        ({"factor": 4.0, "original_max_position_embeddings": 8}, 32),
    ],
)
def test_yarns_factor_extends_the_context(rope, positions):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, **rope}
    model = new_model(max_position_embeddings=32, rope_parameters=rope)
    llm = LLM(model)
    assert llm.max_seq_len == positions
    if positions > 50:
        assert answer(llm) == expected(model)


@pytest.mark.demo_model
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_the_demo_models_file_isnt_kept_mapped_and_its_weights_can_be_replaced():
    def mappings():
        gc.collect()
        file = str(llm.target.source.file("model.safetensors").resolve())
        return Path("/proc/self/maps").read_text().count(file)

    if not packing._PackedMatrix.takes(torch.bfloat16):
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    llm = LLM(DEMO, device="cpu")
    before, second = mappings(), Target(DEMO, device="cpu")
    assert mappings() == before
    del second

    model, tokens = AutoModelForCausalLM.from_pretrained(DEMO), answer(llm)
    model.model.layers[3].self_attn.v_proj.weight.data *= -4
    llm.update_weights({k: v for k, v in model.state_dict().items() if ".layers.3." in k})
    assert answer(llm) == answer(LLM(model)) != tokens


@pytest.mark.demo_model
def test_the_demo_model_under_yarn_peft_and_compile():
    rope = {"rope_type": "yarn", "rope_theta": 1e5, "factor": 2.0}
    model = AutoModelForCausalLM.from_pretrained(
        DEMO, dtype=torch.float32, max_position_embeddings=32, rope_parameters=rope
    )
    model = with_lora(model)
    llm = LLM(torch.compile(model), CONFIGS["ngram"])
    assert (llm.max_seq_len, answer(llm)) == (64, expected(model))
