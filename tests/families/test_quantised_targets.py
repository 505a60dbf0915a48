"""Quantised targets run on their libraries' modules, and decode as transformers does with them."""

import functools
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    Mxfp4Config,
)
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from benchmarks.demo_model import FIXED, MODEL, MTP
from benchmarks.quantised import FORMATS, NF4, load, save_compressed, save_with, weight_bytes
from forerun import (
    LLM,
    DraftTargetDecodingConfig,
    MTPDecodingConfig,
    SamplingParams,
    hf_generate,
)
from forerun.checkpoints import quantisation
from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.models.parts import TransformersParts
from tests.families import published, test_quantisation
from tests.families.published import Published, new_model, write
from tests.families.test_quantisation import COLUMNS, FP8, quantise
from tests.models import (
    ALTERNATING,
    CONFIGS,
    acceptance_levels,
    random_prompts,
    tiny_llm,
    tiny_model,
    token_ids,
    transformers_greedy,
)

PROMPTS = random_prompts([3, 11])
GREEDY = SamplingParams(temperature=0, max_tokens=12)
# bitsandbytes' kernel for CPUs takes only rows of whole blocks.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 64}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
SAVERS = {
    "torchao": FORMATS["torchao int8"],
    "nf4": partial(save_with, BitsAndBytesConfig(**NF4)),
    "nf4_head": partial(save_with, BitsAndBytesConfig(**NF4, llm_int8_skip_modules=[])),
    "llm_int8": partial(save_with, BitsAndBytesConfig(**INT8)),
    "w8a8": partial(save_compressed, "W8A8"),
    "fp8_dynamic": FORMATS["compressed-tensors FP8"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    dense = tmp_path_factory.mktemp("dense")
    tiny_model(dtype=torch.float32, **WIDE).save_pretrained(dense)

    @functools.cache
    def folder(name):
        if name == "torchao":
            torchao()
        SAVERS[name](dense, path := tmp_path_factory.mktemp(name))
        return path

    return folder


def torchao():
    return pytest.importorskip("torchao.quantization", reason="`make test-torchao` runs this")


def greedy(model):
    return [transformers_greedy(model, prompt, 12) for prompt in PROMPTS]


def kinds(model):
    return {name: (type(each), each.dtype) for name, each in model.named_parameters()}


@pytest.mark.parametrize("name", SAVERS)
def test_a_model_decodes_as_in_transformers_by_name_or_loaded(name, saved):
    theirs = load(saved(name))
    loaded = LLM(theirs, CONFIGS["ngram"])
    named = LLM(saved(name), CONFIGS["ngram"], device="cpu")
    outputs = [token_ids(llm.generate(PROMPTS, GREEDY)) for llm in (loaded, named)]
    # Only now does the caller's model have its first pass, in which libraries rearrange weights.
    assert outputs == [greedy(theirs)] * 2
    assert token_ids(loaded.generate(PROMPTS, GREEDY)) == outputs[0]
    assert kinds(named.target.model) == kinds(theirs) == kinds(loaded.target.model)
    given_up = LLM(Target(theirs, share_weights=False))
    assert token_ids(given_up.generate(PROMPTS, GREEDY)) == outputs[0]


@pytest.mark.parametrize("name", ["torchao", "nf4", "llm_int8", "w8a8"])
def test_a_dtype_is_honoured(name, saved):
    llm = LLM(saved(name), device="cpu", dtype="bfloat16")
    assert llm.target.dtype == llm.target.model.model.norm.weight.dtype == torch.bfloat16
    assert llm.generate(PROMPTS, GREEDY)[0].token_ids[0] == greedy(load(saved(name)))[0][0]


@pytest.mark.parametrize("name", ["torchao", "nf4", "w8a8"])
def test_hf_generate_keeps_its_engine(name, saved, monkeypatch):
    model, ids = load(saved(name)), torch.tensor(PROMPTS[:1])
    loop = hf_generate(CONFIGS["ngram"])
    run = partial(model.generate, ids, max_new_tokens=12, do_sample=False, custom_generate=loop)
    first = run()
    monkeypatch.setattr("forerun.integrations.hf._new_engine", None)
    assert torch.equal(run(), first)
    assert first[0, 3:].tolist() == greedy(model)[0]


@pytest.fixture(scope="module", params=["bitsandbytes", "torchao"])
def all_int8(request, tmp_path_factory):
    """The head is quantised too. So is the embedding in torchao's, whose config says nothing."""
    model = tiny_model(dtype=torch.float32)
    if request.param == "torchao":
        options, types = torchao().Int8WeightOnlyConfig(), torch.nn.Linear | torch.nn.Embedding
        torchao().quantize_(model, options, lambda module, _: isinstance(module, types))
        return model
    model.save_pretrained(folder := tmp_path_factory.mktemp("narrow"))
    return load(folder, quantization_config=BitsAndBytesConfig(**INT8, llm_int8_skip_modules=[]))


@pytest.mark.parametrize("worker", ["eagle", "vanilla", "tree", "dspark", "dspark_tree"])
def test_every_head_drafts(worker, all_int8):
    results = tiny_llm(worker, all_int8).generate(PROMPTS, GREEDY)
    assert token_ids(results) == greedy(all_int8)
    assert sum(result.stats.accepted for result in results)


def test_a_quantised_model_drafts_too(saved):
    config = DraftTargetDecodingConfig(
        speculative_model=str(saved("nf4")), max_draft_len=3, **FIXED
    )
    llm = LLM(saved("llm_int8"), config, device="cpu")
    prompts = random_prompts([3, 4, 5, 6, 7, 8])
    results = llm.generate(prompts, GREEDY)
    assert token_ids(results) == token_ids(LLM(llm.target).generate(prompts, GREEDY))
    assert set(acceptance_levels(results)) == {"zero", "partial", "full"}


def test_a_drafter_borrows_rows_of_a_quantised_head(saved):
    target, chosen = Target(saved("nf4_head"), device="cpu"), torch.tensor([1, 5, 40])
    assert target.model.lm_head.weight.dtype == torch.uint8
    hidden = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    head = TransformersParts(target).vocabulary(chosen).head
    torch.testing.assert_close(head(hidden), target.head(hidden)[:, chosen], atol=0.1, rtol=0)


def test_what_would_corrupt_quantised_weights_is_refused(saved):
    model, name = load(saved("llm_int8")), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=r"load it in torch\.float16 on cpu"):
        Target(model, "float16")
    with pytest.raises(ValueError, match=f"{name} is quantised"):
        LLM(model).update_weights({name: torch.zeros(64, 64)})


def test_a_torchao_scale_that_rows_share_is_refused():
    model = tiny_model(dtype=torch.float32)
    ao = torchao()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()))
    with pytest.raises(ValueError, match="an activation scale that rows share"):
        Target(model)


def _product(rows, weight, scales, block_size, *_, **__):
    each = scales.repeat_interleave(block_size[0], 0).repeat_interleave(block_size[1], 1)
    return rows @ (weight.float() * each[: len(weight), : weight.shape[1]]).T


def _batched(rows, weights, scales, block_size, expert_ids):
    pairs = zip(rows, expert_ids, strict=True)
    return torch.stack([_product(row, weights[i], scales[i], block_size) for row, i in pairs])


def _grouped(rows, weights, scales, offsets, tokens_per_expert, block_size):
    return _batched(
        rows, weights, scales, block_size, torch.repeat_interleave(tokens_per_expert.long())
    )


def run_fp8(monkeypatch):
    """Lets transformers' FP8 modules run, with stand-ins for the kernels that need a GPU."""
    kernels = SimpleNamespace(matmul=_product, batched_matmul=_batched, grouped_matmul=_grouped)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: kernels)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(quantisation, "has_fp8", lambda device: True)
    monkeypatch.setattr(quantisation, "lazy_load_kernel", lambda name: kernels)


def narrow(target):
    return {name for name, (_, dtype) in kinds(target.model).items() if dtype.itemsize == 1}


def unreachable(*_, **__):
    raise ValueError("the hub is down")


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_fp8_stays_fp8_where_the_device_runs_it(family, tmp_path, monkeypatch):
    tiny = Published(family)
    # transformers joins an expert's two matrices, so the first must end on a whole block.
    monkeypatch.setattr(test_quantisation, "ROWS", 8)
    tensors = tiny.target_tensors | tiny.mtp_tensors
    stored, values = quantise({name: t for name, t in tensors.items() if "visual" not in name})
    options = FP8 | {
        "weight_block_size": [8, COLUMNS],
        "modules_to_not_convert": ["lm_head", "model.visual"],
    }
    config = tiny.config | {"quantization_config": options}
    fp8 = write(tmp_path / "fp8", config, {"model.safetensors": tensors | stored})
    wide = write(tmp_path / "wide", tiny.config, {"model.safetensors": tensors | values})
    run_fp8(monkeypatch)
    ours, theirs = (LLM(folder, CONFIGS["tree"], device="cpu") for folder in (fp8, wide))
    assert narrow(ours.target) == {
        name
        for name, weight in ours.target.model.named_parameters()
        if re.search(r"proj\w*(\.weight)?$", name) and not re.search("visual|scale", name)
    }
    results, expected = (llm.generate(PROMPTS, GREEDY) for llm in (ours, theirs))
    assert token_ids(results) == token_ids(expected)
    assert results[1].stats.accepted == expected[1].stats.accepted > 0

    for loader in (lambda name: None, unreachable):
        monkeypatch.setattr(quantisation, "lazy_load_kernel", loader)
        with pytest.warns(UserWarning, match="widened from FP8"):
            assert not narrow(Target(fp8, device="cpu"))


@pytest.mark.parametrize("has_kernels", [False, True])
def test_mimos_fp8_blocks_may_run_from_a_heads_keys_into_its_values(
    has_kernels, tmp_path, monkeypatch
):
    """As published, the full layers' do: a head has 1.5 blocks of keys, and one of values."""
    monkeypatch.setitem(published.MIMO_V2, "num_key_value_heads", 2)
    tiny, attention = Published("mimo_v2_flash"), "model.layers.0.self_attn"
    monkeypatch.setattr(test_quantisation, "ROWS", 8)
    tensors = tiny.target_tensors | tiny.mtp_tensors
    stored, values = quantise(tensors)
    key, value = (f"{attention}.{part}_proj.weight" for part in "kv")
    heads = zip(tensors[key].chunk(2), tensors[value].chunk(2), strict=True)
    narrow_heads, wide_heads = quantise({f"proj{i}": torch.cat(h) for i, h in enumerate(heads)})
    for name, rows, blocks in [(key, slice(12), slice(2)), (value, slice(12, 20), slice(2, 3))]:
        stored[name] = torch.cat([narrow_heads[f"proj{i}"][rows] for i in (0, 1)])
        values[name] = torch.cat([wide_heads[f"proj{i}"][rows] for i in (0, 1)])
        scales = [narrow_heads[f"proj{i}_scale_inv"][blocks] for i in (0, 1)]
        stored[name + "_scale_inv"] = torch.cat(scales)
    config = tiny.config | {"quantization_config": FP8 | {"weight_block_size": [8, COLUMNS]}}
    fp8 = write(tmp_path / "fp8", config, {"model.safetensors": stored})
    wide = write(tmp_path / "wide", tiny.config, {"model.safetensors": values})
    if has_kernels:
        run_fp8(monkeypatch)
    llm = LLM(fp8, CONFIGS["eagle"], device="cpu")
    assert ("model.layers.1.self_attn.k_proj.weight" in narrow(llm.target)) == has_kernels
    assert torch.equal(llm.target.model.get_parameter(value), values[value])
    assert token_ids(llm.generate(PROMPTS, GREEDY)) == greedy(load(wide))


def test_mtp_layers_in_compressed_tensors_draft(tmp_path):
    tiny = Published("deepseek_v3")
    stored, values = (tiny.target_tensors | tiny.mtp_tensors for _ in range(2))
    for name, weight in list(stored.items()):
        if re.search(r"proj\w*\.weight$", name) and "eh_proj" not in name:
            scales = stored[name + "_scale"] = weight.abs().amax(1, keepdim=True) / 448
            stored[name] = (weight / scales).to(torch.float8_e4m3fn)
            values[name] = stored[name].float() * scales
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    options = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }

    def run(name, options, tensors):
        config = tiny.config | {"quantization_config": options}
        folder = write(tmp_path / name, config, {"model.safetensors": tensors})
        results = LLM(folder, CONFIGS["eagle"], device="cpu").generate(PROMPTS, GREEDY)
        return token_ids(results), [result.stats.accepted_by_position for result in results]

    tokens, accepted = run("narrow", options, stored)
    assert (tokens, accepted) == run("wide", None, values)
    assert any(map(sum, accepted))
    with pytest.raises(ValueError, match="kv_cache_scheme"):
        run("cache", options | {"kv_cache_scheme": weights}, stored)


def test_kimi_loads_by_name_with_int4_experts(tmp_path):
    """The `quantization_config` is that of moonshotai/Kimi-K2.5."""
    # Here, so that `make gpu-check` can collect this file on a machine that lacks it.
    from compressed_tensors.compressors import pack_to_int32

    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": 32,
    }
    options = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [
            "lm_head",
            "re:.*self_attn.*",
            "re:.*shared_experts.*",
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        ],
    }
    text = new_model("deepseek_v3", moe_intermediate_size=32)
    for name, stack in text.named_parameters():
        if ".experts." in name:
            stack.data = (stack.data * 16).round().clamp(-8, 7) / 16
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    keys = text.config.to_dict() | {"model_type": "kimi_k2"}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(
            "kimi_k25", text_config=keys, vision_config=vision, tie_word_embeddings=False
        )
    )
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    config, tensors = published.saved(model)
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors.pop(name)
        tensors[name + "_packed"] = pack_to_int32((weight * 16).to(torch.int8), 4)
        tensors[name + "_scale"] = torch.full((len(weight), 1), 1 / 16)
        tensors[name + "_shape"] = torch.tensor(weight.shape)
    config["text_config"]["quantization_config"] = options
    config["text_config"] |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}
    target = Target(write(tmp_path, config, {"model.safetensors": tensors}), device="cpu")
    llm = LLM(target, default_config(target))
    assert token_ids(llm.generate(PROMPTS, GREEDY)) == greedy(text)


def test_gpt_oss_is_widened_if_its_kernels_cannot_be_had(tmp_path, monkeypatch):
    """The keys are those of openai/gpt-oss-20b. No test fetches MXFP4's kernels from the hub."""
    monkeypatch.setattr(quantisation, "get_kernel", unreachable)
    keys = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    keys |= {"attention_bias": True, "layer_types": ALTERNATING, "sliding_window": 4}
    keys |= {"rope_scaling": published.YARN | {"rope_type": "yarn", "truncate": False}}
    config, tensors = published.saved(new_model("gpt_oss", rope_theta=150000, **keys))
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, outputs = tensors.pop(name).shape
        tensors[name + "_blocks"] = torch.randint(256, (experts, outputs, 1, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.full((experts, outputs, 1), 122, dtype=torch.uint8)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": dense}
    folder = write(tmp_path, config, {"model.safetensors": tensors})
    with pytest.warns(UserWarning, match="widened from MXFP4.*the hub is down"):
        llm = LLM(folder, CONFIGS["ngram"], device="cpu")
    theirs = load(folder, quantization_config=Mxfp4Config(dequantize=True))
    assert token_ids(llm.generate(PROMPTS, GREEDY)) == greedy(theirs)


@pytest.mark.demo_model
def test_the_demo_model_stays_small_and_speculates():
    model = load(MODEL, quantization_config=BitsAndBytesConfig(**NF4))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    llm = LLM(model, MTPDecodingConfig(max_draft_len=3, **MTP, **FIXED), max_seq_len=64)
    (result,) = llm.generate([prompt], GREEDY)
    assert result.token_ids == transformers_greedy(model, prompt, 12)
    assert "Paris" in tokenizer.decode(result.token_ids)
    assert result.stats.accepted
    assert weight_bytes(llm.target.model) < 120e6  # 269 MB in bfloat16
