"""What vLLM does to its target, it still does with the plug-in."""

import json

import peft
import pytest
import torch
import transformers
import vllm
from PIL import Image
from vllm.lora.request import LoRARequest

from benchmarks.quantised import save_compressed
from forerun.integrations.vllm.drafter import whole_vocabulary
from tests.hosts.demo import MODEL, prompts, tokenizer
from tests.hosts.engines import (
    CONFIGS,
    MAX_LEN,
    generate,
    generate_ours,
    our_steps,
    running_vllm,
    speculating,
    steps_of,
    tokens_of,
)

pytestmark = pytest.mark.demo_model
AS_MISTRAL = {"architectures": ["MistralForCausalLM"]}
BRIEFLY = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def demo_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL)


def drafted_like_plain(name, settings, requests=None, **arguments):
    """The results with a drafter, which must be those without one. The first request must be so
    near the demo model's that it takes at most one step more than that does in our engine."""
    requests, results = requests or [{"prompt_token_ids": prompts()[0]}], []
    for speculation in ({}, speculating(CONFIGS[name])):
        with running_vllm(**settings, **speculation) as llm:
            results.append(llm.generate(requests, BRIEFLY, use_tqdm=False, **arguments))
    assert tokens_of(results[1]) == tokens_of(results[0])
    [ours] = generate_ours(CONFIGS[name], prompts()[:1], max_tokens=BRIEFLY.max_tokens)
    assert steps_of(results[1])[0] <= ours.stats.steps + 1 < BRIEFLY.max_tokens - 2
    assert max(steps_of(results[1])) < BRIEFLY.max_tokens - 1
    return results[1]


def test_a_model_class_of_vllms_own_gives_the_same_states(plain):
    """The demo model otherwise runs on transformers' modules. vLLM's keep the residual apart."""
    settings = speculating(CONFIGS["dspark"]) | {"hf_overrides": AS_MISTRAL}
    with running_vllm(**settings) as llm:
        results = generate(llm, prompts()[:1])
    assert tokens_of(results) == tokens_of(plain["greedy"])[:1]
    assert steps_of(results) == our_steps("dspark")[:1]


def test_a_target_with_sliding_windows_has_several_block_tables(plain):
    layer_types = ["sliding_attention", "full_attention"] * 15
    # Just too long to hide a token, so that the drafter's steps can be compared.
    overrides = AS_MISTRAL | {"sliding_window": MAX_LEN - 1, "layer_types": layer_types}
    with running_vllm(hf_overrides=overrides, **speculating(CONFIGS["dspark"])) as llm:
        [groups] = llm.collective_rpc(lambda worker: len(worker.model_runner.attn_groups))
        results = generate(llm)
    assert groups > 1
    assert tokens_of(results) == tokens_of(plain["greedy"])
    assert steps_of(results) == our_steps("dspark")


def test_a_lora_adapter(tmp_path):
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(demo_model(), adapter).save_pretrained(tmp_path)
    requests = [{"prompt_token_ids": prompts()[0]}] * 2
    adapters = [None, LoRARequest("random", 1, str(tmp_path))]
    results = drafted_like_plain("dspark", {"enable_lora": True}, requests, lora_request=adapters)
    base, adapted = tokens_of(results)
    assert adapted != base


def test_quantised_weights(tmp_path):
    """Only the weights: a quantised activation turns rounding into another output."""
    save_compressed("FP8_DYNAMIC", MODEL, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    (tmp_path / "config.json").write_text(json.dumps(config))
    drafted_like_plain("mtp", {"model": str(tmp_path), "tokenizer": MODEL})


def test_a_quantised_embedding_is_lent_to_no_drafter():
    def borrow_quantised(worker):
        model = worker.get_model()
        weight, _ = whole_vocabulary(model, worker.model_config)
        for each in model.parameters():
            if each.shape == weight.shape:
                each.data = each.data.to(torch.float8_e4m3fn)
        whole_vocabulary(model, worker.model_config)

    with running_vllm() as llm, pytest.raises(ValueError, match="embed_tokens is quantised"):
        llm.collective_rpc(borrow_quantised)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's kernel needs AVX-512"
)
def test_a_quantised_kv_cache():
    drafted_like_plain("dspark", {"kv_cache_dtype": "fp8"})


def test_a_prompt_of_embeddings(plain):
    embeddings = demo_model().get_input_embeddings().weight.data[prompts()[0]].float()
    with running_vllm(enable_prompt_embeds=True, **speculating(CONFIGS["dspark"])) as llm:
        [result] = llm.generate({"prompt_embeds": embeddings}, BRIEFLY, use_tqdm=False)
    assert tokens_of([result]) == [tokens_of(plain["greedy"])[0][: BRIEFLY.max_tokens]]
    assert steps_of([result]) < [BRIEFLY.max_tokens - 1]


IMAGE, IMAGE_SIZE, PATCH_SIZE = "<repo_name>", 32, 16


def save_with_vision(folder):
    """The demo model as LLaVA's text model, behind a random vision tower."""
    torch.manual_seed(0)
    text = demo_model()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision = transformers.CLIPVisionConfig(
        image_size=IMAGE_SIZE, patch_size=PATCH_SIZE, num_attention_heads=1, **sizes
    )
    image_id = tokenizer().convert_tokens_to_ids(IMAGE)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text.config, image_token_index=image_id
    )
    model = transformers.LlavaForConditionalGeneration(config).to(text.dtype)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size=IMAGE_SIZE, crop_size=IMAGE_SIZE)
    transformers.LlavaProcessor(
        images, tokenizer(), PATCH_SIZE, "default", image_token=IMAGE, num_additional_image_tokens=1
    ).save_pretrained(folder)


def test_images(tmp_path):
    save_with_vision(tmp_path)
    text = tokenizer().decode(prompts()[0])
    requests = [
        {"prompt": text},
        {
            "prompt": text.replace("What", f"{IMAGE}What"),
            "multi_modal_data": {"image": Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "red")},
        },
    ]
    # vLLM's own class for LLaVA needs torchvision.
    settings = {"model": str(tmp_path), "model_impl": "transformers"}
    without, with_image = drafted_like_plain("dspark", settings, requests)
    patches = (IMAGE_SIZE // PATCH_SIZE) ** 2
    assert len(with_image.prompt_token_ids) == len(without.prompt_token_ids) + patches
