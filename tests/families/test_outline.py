"""A drafter that is loaded beside another engine's target is the one that our engine loads."""

import pytest

from forerun import LLM, SamplingParams
from forerun.checkpoints.drafter import CheckpointLoader
from forerun.checkpoints.outline import TargetOutline
from forerun.checkpoints.target import Target
from tests.models import CONFIGS, acceptance_levels, random_prompts


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "mimo_v2_flash"])
def test_a_checkpoints_own_mtp_layers_draft_alike_on_an_outline(family, published):
    tiny, folder = published(family)
    target, model = Target(folder, device="cpu"), tiny.model
    weights = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    outline = TargetOutline(target.source, model.config, *weights)
    assert all(each.is_meta for each in outline.decoder.layers.parameters() if each.ndim > 1)

    def generate(drafter):
        llm = LLM(target, CONFIGS["eagle"], draft_model=drafter, max_batch_size=3)
        return llm.generate(
            random_prompts([2, 19, 6]), SamplingParams(temperature=0, max_tokens=24)
        )

    results = generate(CheckpointLoader(outline).load(None))
    assert [each.stats for each in results] == [each.stats for each in generate(None)]
    assert "full" in acceptance_levels(results)
