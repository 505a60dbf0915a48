"""The examples and the README's code, as a newcomer runs them; and the demo model's promises."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, DSparkDecodingConfig, MTPDecodingConfig, SamplingParams
from forerun.checkpoints.target import Target
from forerun.cli import main
from forerun.engine import GenerationStats
from forerun.testing import check_worker
from tests.models import token_ids, transformers_greedy

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MTP = {"speculative_model": ROOT / "examples/drafters/smollm2-135m-mtp"}
DSPARK = {"speculative_model": ROOT / "examples/drafters/smollm2-135m-dspark"}
QUESTIONS = ["What is 17 + 25? Explain.", "Write a Python function that adds two numbers.", "Hi!"]
EXAMPLES = {
    "custom_worker.py": "tokens per step",
    "demo.py": "times as fast",
    "draw_tree.py": "<- accepted",
    "minimal_engine.py": "DSpark",
    "own_sampler.py": "in forerun.LLM",
}


def test_every_example_is_run():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == set(EXAMPLES)


@pytest.mark.demo_model
@pytest.mark.parametrize(("name", "expected"), EXAMPLES.items())
def test_example(name, expected, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_custom_worker_conforms():
    example = runpy.run_path(str(ROOT / "examples/custom_worker.py"))
    check_worker(example["SuccessorWorker"](example["SuccessorConfig"]()))


@pytest.mark.demo_model
def test_the_readmes_code_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"python", "sh"}
    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for command in (shlex.split(line, comments=True) for line in code.splitlines()):
            # One is this test run, and the other is `examples/demo.py`.
            if command not in (["make", "test"], ["make", "demo"]):
                assert command[0] == "forerun"
                monkeypatch.setattr(sys, "argv", command)
                with pytest.raises(SystemExit, match=r"^0$"):
                    main()


@pytest.mark.demo_model
def test_float32_output_of_the_demo_model_is_unchanged():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    target = Target(model)
    plain = LLM(target, tokenizer=AutoTokenizer.from_pretrained(MODEL))
    prompts = [plain.encode_question(question) for question in QUESTIONS]
    greedy = SamplingParams(temperature=0, max_tokens=20)
    seeded = [SamplingParams(temperature=0.8, top_p=0.95, seed=s, max_tokens=20) for s in range(3)]
    expected = [transformers_greedy(model, prompt, 20) for prompt in prompts]
    expected += [
        plain.generate(*request)[0].token_ids for request in zip(prompts, seeded, strict=True)
    ]

    fixed = {"adaptive_draft_len": False}
    for config in [
        MTPDecodingConfig(max_draft_len=3, **MTP, **fixed),
        MTPDecodingConfig(max_draft_len=3, use_mtp_vanilla=True, **MTP, **fixed),
        MTPDecodingConfig(use_dynamic_tree=True, **MTP, **fixed),
        MTPDecodingConfig(use_dynamic_tree=True, **MTP),
        DSparkDecodingConfig(**DSPARK, **fixed),
        DSparkDecodingConfig(**DSPARK),
    ]:
        llm = LLM(target, config, max_batch_size=6)
        results = llm.generate(prompts * 2, [greedy] * 3 + seeded)
        assert token_ids(results) == expected, config
        assert llm.generate(prompts[0], greedy)[0].token_ids == expected[0]
        assert llm.generate(prompts[1], seeded[1])[0].token_ids == expected[4]
        if not config.adaptive_draft_len:
            assert GenerationStats.total(one.stats for one in results).tokens_per_step > 1.5
