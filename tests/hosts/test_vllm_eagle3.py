"""What `forerun distill --method eagle3` writes, under vLLM's own method."""

import pytest

from forerun.checkpoints.target import Target
from forerun.distill.run import DistillSettings, distill
from forerun.integrations.vllm import internals
from tests.hosts.demo import MODEL, NEW_TOKENS, QUESTIONS, prompts, tokenizer
from tests.hosts.eagle3_acceptance import compare
from tests.hosts.engines import generate, running_vllm, speculating, steps_of, tokens_of

pytestmark = pytest.mark.demo_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It learns the very questions that it is asked, so that some chains are accepted whole."""
    out, questions = tmp_path_factory.mktemp("eagle3"), sorted(QUESTIONS * 3)
    sizes = {"num_prompts": len(questions), "max_tokens": NEW_TOKENS, "draft_vocab_size": 1024}
    settings = DistillSettings(method="eagle3", epochs=24, **sizes)
    with internals.uncompiled_modules():
        distill(Target(MODEL, device="cpu"), tokenizer(), out, out / "work", settings, questions)
    return out


@pytest.fixture(scope="module")
def both(folder):
    return compare(folder, prompts(), NEW_TOKENS)


def test_vllm_alone_takes_our_engines_steps(both):
    theirs, ours = both
    assert theirs == ours
    # Over two tokens a step, so drafts that follow the head's own state are accepted too.
    assert min(steps / (len(tokens) - 1) for tokens, steps in ours) < 1 / 2


def test_so_does_the_plug_in(folder, both):
    config = {"decoding_type": "Eagle3", "speculative_model": str(folder), "max_draft_len": 3}
    with running_vllm(**speculating(config)) as llm:
        results = generate(llm, prompts()[:1])
    assert [*tokens_of(results), *steps_of(results)] == list(both[0][0])
