"""Latent MLA, beyond what each family's own tests show: the cache's size, and other projections."""

from dataclasses import replace
from types import MethodType

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.testing.probes import capture_on_cpu
from tests.families.published import new_model
from tests.models import CONFIGS, mtp_drafter, random_prompts, token_ids, transformers_greedy

PROMPTS = random_prompts([3, 21])
GREEDY = SamplingParams(temperature=0, max_tokens=8)
# Those of deepseek-ai/DeepSeek-V3.2's config.json, as of V3's and Kimi K2's.
PUBLISHED = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "head_dim": 64}
PUBLISHED |= {"v_head_dim": 128}


def check_output(llm, model):
    expected = [transformers_greedy(model, prompt, 8) for prompt in PROMPTS]
    assert token_ids(llm.generate(PROMPTS, GREEDY)) == expected


@pytest.mark.parametrize(
    ("family", "options", "widths"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, [576, 576, 576]),
        # The second layer shares the first's selection, and a distilled head has no indexer.
        ("glm_moe_dsa", {"index_head_dim": 128}, [576 + 128, 576, 576]),
    ],
)
def test_a_cell_holds_the_latent_and_the_rotated_key(family, options, widths):
    model = new_model(family, **PUBLISHED | options)
    target = Target(model, device="cpu")
    llm = LLM(target, CONFIGS["tree"], draft_model=mtp_drafter(target))
    check_output(llm, model)
    assert llm.core.runner.attention.cache.cell_bytes(1) == sum(widths) * 4


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_every_back_end_runs_a_tree(family, published, device):
    tiny, folder = published(family)
    config = CONFIGS["tree"].model_copy(update={"max_draft_len": 2, "max_total_draft_tokens": 3})
    prompt = PROMPTS[1][:6]
    result = LLM(folder, config, device=device).generate(
        prompt, SamplingParams(temperature=0, max_tokens=3)
    )
    assert result[0].token_ids == transformers_greedy(tiny.model, prompt, 3)


@torch.no_grad()
def test_a_projection_of_another_class_is_absorbed_and_follows_updates():
    model = new_model("deepseek_v3")
    for layer in model.model.layers:
        linear = layer.self_attn.kv_b_proj
        layer.self_attn.kv_b_proj = nn.Sequential(nn.Linear(12, 12, bias=False), linear)
    llm = LLM(model)
    check_output(llm, model)
    before = token_ids(llm.generate(PROMPTS, GREEDY))
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj[0].weight.mul_(-8)
    check_output(llm, model)
    assert token_ids(llm.generate(PROMPTS, GREEDY)) != before


def test_a_replaced_forward_is_kept_or_refused():
    def doubled(attention, **inputs):
        output, *others = type(attention).forward(attention, **inputs)
        return 2 * output, *others

    dense, sparse = new_model("deepseek_v3"), new_model("deepseek_v32")
    for model in (dense, sparse):
        attention = model.model.layers[0].self_attn
        attention.forward = MethodType(doubled, attention)
    check_output(LLM(dense), dense)
    with pytest.raises(ValueError, match="DeepseekV32"):
        Target(sparse)


def test_a_cached_prefix_has_its_indexer_keys(published):
    tiny, folder = published("deepseek_v32")
    llm, prompt = LLM(folder, CONFIGS["tree"]), random_prompts([40])[0]
    llm.generate(prompt[:36], GREEDY)
    (result,) = llm.generate(prompt, GREEDY)
    assert result.stats.cached_prompt_tokens == 32
    assert result.token_ids == transformers_greedy(tiny.model, prompt, 8)


def test_each_request_reuses_its_own_selection_in_later_draft_passes(published):
    """GLM-5.2's `index_share_for_mtp_iteration`. Only the drafts' logits would show a mix-up."""
    tiny, folder = published("glm_moe_dsa")
    llm, passes = LLM(folder, CONFIGS["eagle"], device="cpu"), []
    vocabulary = llm.draft_model.vocabulary

    def head(hidden):
        passes.append(vocabulary.head(hidden))
        return passes[-1]

    llm.draft_model.vocabulary = replace(vocabulary, head=head)
    results = [llm.submit(prompt, GREEDY) for prompt in PROMPTS]
    llm.step()
    for prompt, result, ours in zip(PROMPTS, results, torch.stack(passes, 1), strict=True):
        expected = tiny.draft_logits(prompt + result.token_ids, 3, vanilla=False)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_sparse_steps_run_as_graphs(published):
    tiny, folder = published("glm_moe_dsa")
    llm = LLM(folder, CONFIGS["tree"], device="cpu")
    llm.core.runner.use_graphs(capture_on_cpu)
    check_output(llm, tiny.model)
    assert len(llm.core.runner.graphs)


def test_kimi_runs_as_its_text_model():
    text = new_model("deepseek_v3")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    keys = text.config.to_dict() | {"model_type": "kimi_k2"}
    config = AutoConfig.for_model("kimi_k25", text_config=keys, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.weight = text.lm_head.weight
    llm = LLM(model, CONFIGS["ngram"])
    assert set(llm.target.cache_shapes.values()) == {(1, 12 + 8)}
    check_output(llm, text)
