"""Each family, from its files to its tokens: the output and the drafts equal a reference's."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from tests.families.published import LAYOUTS
from tests.models import (
    CONFIGS,
    acceptance_levels,
    random_prompts,
    token_ids,
    transformers_greedy,
)

PROMPTS = random_prompts([1, 2, 6, 19, 4, 11])
WORKERS = ["eagle", "vanilla", "tree"]
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=0)


@pytest.mark.parametrize("family", LAYOUTS)
def test_output_equals_transformers(family, published):
    tiny, folder = published(family)
    expected = [transformers_greedy(tiny.model, prompt, 24) for prompt in PROMPTS]
    logprobs = []
    for prompt, output in zip(PROMPTS, expected, strict=True):
        logits = tiny.model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        logprobs += logits.log_softmax(1).amax(1).tolist()

    target = Target(folder, device="cpu")
    for worker in [None, *WORKERS]:
        llm = LLM(target, CONFIGS.get(worker), max_batch_size=3, prefill_chunk_size=7)
        results = llm.generate(PROMPTS, GREEDY)
        assert token_ids(results) == expected, worker
        ours = [entry.logprob for result in results for entry in result.logprobs]
        assert ours == pytest.approx(logprobs, abs=1e-4), worker
        if worker:
            assert acceptance_levels(results) == {"zero", "partial", "full"}, worker


def drafts_by_step(llm, prompt, steps):
    """After each step that emits: the sequence, and the logits of each of the drafter's passes."""
    vocabulary, passes = llm.draft_model.vocabulary, []

    def head(hidden):
        passes.append(vocabulary.head(hidden))
        return passes[-1]

    llm.draft_model.vocabulary = replace(vocabulary, head=head)
    result = llm.submit(prompt, SamplingParams(temperature=0))
    while result.stats.steps < steps:
        passes.clear()
        llm.step()
        if result.token_ids:
            yield prompt + result.token_ids, passes


def check_drafts(tiny, llm, worker, steps=4):
    for tokens, passes in drafts_by_step(llm, PROMPTS[2], steps):
        # Past its root, a tree's pass has many rows. Its first is the greedy chain's second.
        depth = 2 if worker == "tree" else 3
        ours = torch.stack([logits.flatten(0, -2)[0] for logits in passes[:depth]])
        expected = tiny.draft_logits(tokens, depth, vanilla=worker == "vanilla")
        torch.testing.assert_close(ours.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", LAYOUTS)
def test_draft_logits_equal_the_reference(family, published):
    tiny, folder = published(family)
    target = Target(folder, device="cpu")
    for worker in WORKERS:
        config = CONFIGS[worker]
        if worker == "tree":
            config = config.model_copy(update={"use_ngram_grafts": False})
        check_drafts(tiny, LLM(target, config, prefill_chunk_size=4), worker)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text", "nemotron_h", "mimo_v2_flash"])
def test_several_modules_each_draft_with_their_own_weights(family, published):
    tiny, folder = published(family, 2)
    llm = LLM(folder, CONFIGS["vanilla"], device="cpu")
    assert llm.worker.config.num_nextn_predict_layers == 2
    check_drafts(tiny, llm, "vanilla")


@pytest.mark.parametrize(
    ("family", "modules"), [("deepseek_v3", 2), ("glm4_moe", 1), ("qwen3_next", 1)]
)
def test_draft_logits_equal_those_of_transformers_mtp_model(family, modules, published):
    _, folder = published(family, modules)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if family == "qwen3_next":
        if not hasattr(MtpModel, "forward_layer"):
            pytest.skip("this release of transformers can't read Qwen's MTP tensors")
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    else:
        # transformers looks for MTP tensors at the layer numbers of the full-size models.
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\.", r"model\.layers\.3\."]
    theirs, expected = MtpModel.from_pretrained(model).eval(), []
    theirs.shared_head.register_forward_hook(lambda head, _, logits: expected.append(logits[:, -1]))

    llm = LLM(folder, CONFIGS["vanilla"], device="cpu")
    for tokens, passes in drafts_by_step(llm, PROMPTS[3], steps=3):
        ids = torch.tensor([tokens])
        hidden = model.model(ids[:, :-1]).last_hidden_state
        positions = torch.arange(1, len(tokens))[None]
        expected.clear()
        theirs(ids[:, 1:], hidden, torch.ones_like(positions), positions, None)
        torch.testing.assert_close(passes[:modules], expected, atol=1e-4, rtol=0)
