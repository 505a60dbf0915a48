"""The commands on awkward input, and on the demo model."""

import gzip
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from forerun import LLM
from forerun.engine import Generation
from forerun.engine.results import StreamUpdate
from tests.test_cli import forerun, model  # noqa: F401

DEMO = "HuggingFaceTB/SmolLM2-135M-Instruct"
ESCAPE = "\x1b]0;title\x07\x9b2J"
SPELT = r"\x1b]0;title\x07\x9b2J"
LATIN_1 = b"caf\xe9".decode(errors="surrogateescape")
OWN_WORKER = """
from forerun import DecodingConfig, register_worker
from forerun.workers import PlainWorker

class OwnConfig(DecodingConfig): ...

@register_worker(OwnConfig)
class OwnWorker(PlainWorker): ...
"""


@pytest.fixture
def tiny(model, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(model, tmp_path / "tiny")


def test_bad_input_gets_one_printable_line(tiny, tmp_path, monkeypatch):
    files = {
        "key.json": json.dumps({"decoding_type": "NGram", ESCAPE: 1}),
        "half-key.json": json.dumps({"decoding_type": "NGram", "\ud83d": 1}),
        "half-value.json": json.dumps({"decoding_type": "MTP", "speculative_model": "\ud83d"}),
        "deep.yaml": "- " * 5000,
        "deep/config.json": "[" * 100_000,
        "long.json": json.dumps({"decoding_type": "x" * 100_000}),
    }
    (tmp_path / "deep").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.stdin", io.StringIO(LATIN_1))
    for arguments, cause in [
        (["generate", tiny, "a", "--config", "key.json"], SPELT),
        (["generate", tiny, "a", "--config", "half-key.json"], "unicode"),
        (["generate", tiny, "a", "--config", "half-value.json"], r"\ud83d"),
        (["generate", tiny, "a", "--config", "deep.yaml"], "nested"),
        (["generate", tiny, "a", "--config", "long.json"], "decoding_type"),
        (["generate", tiny, "a", "--drafter", "deep"], "config.json is not valid JSON"),
        (["generate", tiny, "a", "--device", "meta"], "meta"),
        (["generate", tiny, "a", "--import", "absent_module"], "absent_module"),
        (["generate", tiny, "a", "--import", "./worker.py"], "module's name"),
        (["generate", f"./{ESCAPE}", "a"], SPELT),
        (["generate", tiny, LATIN_1], "the prompt is not UTF-8"),
        (["generate", tiny], "the prompt is not UTF-8"),
        (["generate", LATIN_1, "a"], r"caf\udce9 is not UTF-8"),
        (["generate", tiny, "a", "--revision", "v2"], "no revision 'v2'"),
        (["bench", tiny, "--revision", "v2"], "no revision 'v2'"),
        (["distill", tiny, "--out", "out", "--revision", "v2"], "no revision 'v2'"),
        (["bench", tiny, "--drafter", LATIN_1], "not UTF-8"),
        (["bench", tiny, "--prompts", f"{ESCAPE}.csv"], SPELT),
        (["distill", tiny, "--out", LATIN_1], "not UTF-8"),
        (["distill", tiny, "--out", "out", "--seed", 2**70], "seed"),
    ]:
        message = forerun(*arguments)
        assert cause in message
        assert message.isprintable()
        assert len(message) < 2100


def test_a_models_control_codes_are_spelt_out(tiny, capsys, monkeypatch):
    update = StreamUpdate(f"é\t{ESCAPE}\n", [1], Generation([1]))
    monkeypatch.setattr(LLM, "stream", lambda *arguments: [update])
    assert forerun("generate", tiny, "a", "--plain") is None
    assert capsys.readouterr().out == f"é\t{SPELT}\n\n"


def test_bench_spells_out_names_and_skips_long_prompts(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    entries = [("a", ESCAPE), ("left out", "odd"), ("b", "[/b]"), ("-", "odd"), ("x" * 600, "long")]
    prompts, config = tmp_path / f"{LATIN_1}.json", tmp_path / f"{ESCAPE}{LATIN_1}.yaml"
    prompts.write_text(json.dumps([{"prompt": text, "category": name} for text, name in entries]))
    config.write_text("decoding_type: NGram")
    options = ["--prompts", prompts, "--config", config, "--every", 2, "--max-tokens", 2]
    folder = tiny.rename(tmp_path / ESCAPE)
    assert forerun("bench", folder, *options, "--json", "a.json", "--plot", "a.svg") is None
    out, err = capsys.readouterr()
    assert (out + err).replace("\n", "").isprintable()
    assert out.count(SPELT) == 4
    assert "forerun: warning: skipped 1 of 3 prompts" in err
    row = json.loads((tmp_path / "a.json").read_text())["results"][0]
    assert list(row["tokens_per_second_by_category"]) == [ESCAPE, "[/b]"]


def test_bench_overwrites_only_its_own_reports(tiny, tmp_path):
    (tmp_path / "prompts.json").write_text('["a"]')
    (tmp_path / "link.json").hardlink_to("prompts.json")
    (tmp_path / "link.png").symlink_to("prompts.json")
    command = ["bench", tiny, "--prompts", "prompts.json", "--max-tokens", 2]
    for options, cause in [
        (["--json", tmp_path / "prompts.json"], "one of the inputs"),
        (["--json", "link.json"], "one of the inputs"),
        (["--plot", "link.png"], "one of the inputs"),
        (["--json", tiny / "config.json"], "isn't an earlier report"),
        (["--json", "a.svg", "--plot", tmp_path / "a.svg"], "same file"),
        (["--json", tiny], "is a folder"),
    ]:
        assert cause in forerun(*command, *options)
    assert (tmp_path / "prompts.json").read_text() == '["a"]'
    assert [forerun(*command, "--json", "report.json") for _ in range(2)] == [None, None]


@pytest.mark.demo_model
def test_the_demo_model_is_benched_by_spec_benchs_tasks(tmp_path, capsys):
    tasks = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    lines = [
        json.dumps({"question_id": 1, "category": name, "turns": ["Say: a b a b", "Again."]})
        for name in ["writing", "coding", *tasks]
    ]
    (tmp_path / "question.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    options = ["--prompts", tmp_path / "question.jsonl.gz", "--per-category", 1]
    options += ["--revision", "12fd25f77366fa6b3b4b768ec3050bf629380bac"]
    assert forerun("bench", DEMO, *options, "--max-tokens", 3, "--batch-size", 6) is None
    out = capsys.readouterr().out
    assert re.findall(r"^ *(\w+) +[\d.]+ +[\d.]+x \(", out, re.MULTILINE) == ["mt_bench", *tasks]
    assert "6/6" in out


@pytest.mark.demo_model
def test_the_demo_model_is_distilled_from_sharegpt_and_then_answers(tmp_path, capsys):
    chats = [
        {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]}
        for text in ("Why is the sky blue?", "word " * 3000, "Name a prime.")
    ]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    options = ["--prompts", tmp_path / "chats.json", "--num-prompts", 2, "--max-tokens", 4]
    assert forerun("distill", DEMO, "--out", tmp_path / "head", *options, "--epochs", 1) is None
    assert "skipped 1 of 3 prompts" in capsys.readouterr().err
    question = ["What is the capital of France?", "--max-tokens", 8]
    assert forerun("generate", DEMO, *question, "--drafter", tmp_path / "head") is None
    assert "Paris" in capsys.readouterr().out


@pytest.mark.demo_model
def test_the_demo_model_takes_other_engines_configs_and_a_users_own(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry not in ("", ".")])
    (tmp_path / "own_worker.py").write_text(OWN_WORKER)
    drafter = Path(__file__).parents[1] / "examples/drafters/smollm2-135m-mtp"
    tensorrt_llm = "kv_cache_config: {dtype: fp8}\nspeculative_config:\n  decoding_type: MTP\n"
    tensorrt_llm += "  max_draft_len: 3\n  allow_advanced_sampling: true\n"
    vllm = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4})
    for text, options, worker in [
        (tensorrt_llm, ["--drafter", drafter], "MTPEagleWorker"),
        (vllm, [], "NGramWorker"),
        ("decoding_type: OwnConfig", ["--import", "own_worker"], "OwnWorker"),
    ]:
        (tmp_path / "a.yaml").write_text(text)
        question = ["What is the capital of France?", "--max-tokens", 8, "--config", "a.yaml"]
        assert forerun("generate", DEMO, *question, *options) is None
        out, err = capsys.readouterr()
        assert "Paris" in out
        assert worker in err
