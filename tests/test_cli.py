"""The commands, end to end on a tiny model. Distillation is tested through them."""

import json
import shutil
import warnings

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from forerun import LLM, DSparkDecodingConfig, MTPDecodingConfig, SamplingParams
from forerun.checkpoints.drafter import load_drafter
from forerun.checkpoints.target import Target
from forerun.cli import main
from forerun.distill import DistillSettings, data, distill, train
from forerun.distill.calibration import calibration_error, fit_calibration
from forerun.engine import GenerationStats
from tests.models import tiny_model, tiny_tokenizer

SMALL = ["--num-prompts", "48", "--max-tokens", "24", "--device", "cpu"]


def forerun(*arguments):
    """Returns the error message, or None."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr("sys.argv", ["forerun", *map(str, arguments)])
        patch.setattr(train, "BATCH_ROWS", 600)
        patch.setattr(train, "LEARNING_RATE", 0.02)
        with pytest.raises(SystemExit) as exit_:
            main()
    return exit_.value.code or None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), tiny_tokenizer()
    target = tiny_model(dtype=torch.float32, vocab_size=257, max_position_embeddings=512)
    target.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def head(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("head")
    options = ["--epochs", 6, "--num-nextn-predict-layers", 2]
    assert forerun("distill", model, "--out", out, *SMALL, *options) is None
    return out


def acceptance(model, config):
    llm = LLM(model, config, device="cpu")
    prompts = [llm.encode_question(text) for text in ("Why?", "What is it", "Tell me more", "Go")]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=40))
    return GenerationStats.total(result.stats for result in results).acceptance_by_position


def test_a_distilled_head_has_learnt_each_of_its_layers(model, head):
    assert sorted(path.name for path in head.iterdir()) == ["config.json", "model.safetensors"]
    assert str(model.parent) not in (head / "config.json").read_text()
    first, second = acceptance(
        model, MTPDecodingConfig(speculative_model=head, adaptive_draft_len=False)
    )
    assert first > 0.25
    assert second > 0.05


def test_a_distilled_dspark_has_learnt_and_is_calibrated(model, tmp_path):
    options = ["--method", "dspark", "--block-size", 3, "--epochs", 6, "--draft-vocab-size", 250]
    assert forerun("distill", model, "--out", tmp_path, *SMALL, *options) is None
    config = DSparkDecodingConfig(speculative_model=tmp_path, adaptive_draft_len=False)
    assert acceptance(model, config)[1] > 0.03
    assert json.loads((tmp_path / "config.json").read_text())["confidence_temperatures"] != [1] * 3


def test_calibration_undoes_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20_000, 2, generator=generator)
    survived = (torch.rand(20_000, 2, generator=generator) < logits.sigmoid()).cumprod(1).bool()
    claimed = (logits * 2 + 1).sigmoid().cumprod(1)
    assert calibration_error(claimed[:, 0], survived[:, 0]) > 0.05
    temperatures, offsets = fit_calibration(claimed, survived)
    assert temperatures + offsets == pytest.approx([2, 2, -0.5, -0.5], abs=0.2)


@pytest.mark.parametrize("stage", ["Generating", "Training"])
def test_an_interrupted_distillation_resumes_to_the_same_weights(
    stage, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(data, "SHARD_PROMPTS", 4)
    monkeypatch.setattr(train, "CHECKPOINT_STEPS", 2)
    settings = DistillSettings(num_prompts=8, max_tokens=6, epochs=5)
    target, seen = Target(model, device="cpu"), []

    def run(name, report=lambda *progress: None):
        distill(
            target,
            tiny_tokenizer(),
            tmp_path / name,
            tmp_path / f"{name}-work",
            settings,
            ["Hi"],
            report,
        )
        return load_file(tmp_path / name / "model.safetensors")

    def interrupt(name, done, total, remark):
        if name == stage and done == 4:
            raise KeyboardInterrupt

    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", interrupt)
    shards = {path: path.stat().st_mtime_ns for path in (tmp_path / "resumed-work").glob("data*")}
    resumed = run("resumed", lambda name, done, *rest: seen.append((name, done)))
    assert shards
    assert all(path.stat().st_mtime_ns == time for path, time in shards.items())
    assert (("Training", 1) in seen) == (stage == "Generating")
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize("fault", ["delete", "rename", "reshape"])
def test_any_damaged_tensor_fails_the_load_by_name(fault, model, head, tmp_path):
    target, weights = Target(model, device="cpu"), load_file(head / "model.safetensors")
    shutil.copy(head / "config.json", tmp_path)
    for name, tensor in weights.items():
        damaged = {other: one for other, one in weights.items() if other != name}
        damaged |= {"rename": {name + "_": tensor}, "reshape": {name: tensor[1:]}}.get(fault, {})
        save_file(damaged, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=name):
            load_drafter(str(tmp_path), target)


def test_a_head_fits_its_own_target_in_any_dtype_and_no_other(model, head):
    for dtype in ("bfloat16", "float16", "float64"):
        assert len(load_drafter(str(head), Target(model, dtype, "cpu")).layers) == 2
    with pytest.warns(UserWarning, match=f"other weights .{model.name}.*fewer drafts"):
        assert load_drafter(str(head), Target(tiny_model(vocab_size=257, seed=5))).layers
    with pytest.raises(ValueError, match=f"made for {model.name}.*layers is 3"):
        load_drafter(str(head), Target(tiny_model(vocab_size=257, num_hidden_layers=3)))


def test_generate_prints_the_same_answer_with_any_worker(model, head, tmp_path, capsys):
    (tmp_path / "tree.yaml").write_text("decoding_type: MTP\nuse_dynamic_tree: true\n")
    answers = set()
    for options, worker in [
        (["--plain"], "PlainWorker"),
        ([], "NGramWorker"),
        (["--drafter", head], "MTPWorker"),
        (["--drafter", head, "--config", tmp_path / "tree.yaml"], "DynamicTreeWorker"),
    ]:
        sampling = ["--max-tokens", 20, "--temperature", 0.5, "--seed", 1]
        assert forerun("generate", model, "Hello", *sampling, *options) is None
        output = capsys.readouterr()
        assert "20 tokens" in output.err
        assert worker in output.err
        answers.add(output.out)
    assert len(answers) == 1


def test_bench_reports_every_worker_and_ends_with_a_config(model, head, tmp_path, capsys):
    outputs = ["--json", tmp_path / "a.json", "--plot", tmp_path / "a.png"]
    options = ["--drafter", head, "--max-tokens", 8, "--batch-size", 3]
    assert forerun("bench", model, *options, *outputs) is None
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [row["name"] for row in rows] == ["plain", "n-gram", "MTP chain", "MTP tree"]
    assert all(row["divergences"] == [] for row in rows)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    ending = "#" + capsys.readouterr().out.rpartition("\n#")[2]
    assert yaml.safe_load(ending) == max(rows, key=lambda row: row["tokens_per_second"])["config"]


def test_bench_shows_the_margin_where_outputs_part(model, tmp_path, capsys):
    lossy = {"use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 257, "relaxed_delta": 1}
    lossy |= {"begin_thinking_phase_token": 256, "end_thinking_phase_token": 0}
    config = {"decoding_type": "NGram", "adaptive_draft_len": False} | lossy
    (tmp_path / "lossy.json").write_text(json.dumps(config))
    options = [
        "--config",
        tmp_path / "lossy.json",
        "--max-tokens",
        24,
        "--json",
        tmp_path / "a.json",
    ]
    assert forerun("bench", model, *options) is None
    divergences = json.loads((tmp_path / "a.json").read_text())["results"][1]["divergences"]
    assert max(divergence["margin"] for divergence in divergences) > 0.5
    assert "logit margin" in capsys.readouterr().out


def test_errors_take_one_line_and_name_the_cause(model, head, tmp_path):
    (tmp_path / "typo.yaml").write_text("decoding_type: MTP\nmax_draft_length: 3\n")
    (tmp_path / "broken.yaml").write_text("decoding_type: [MTP\n")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n\n{"id": "b"}\n')
    for source in (head, model):
        weights = shutil.copytree(source, tmp_path / source.name) / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
    for arguments, cause in [
        (["generate", "./absent", "a"], "absent is not a folder"),
        (["generate", model, " "], "prompt is empty"),
        (["generate", model, "x" * 600], "max_seq_len=512"),
        (["generate", model, "a", "--top-p", 2], "top_p"),
        (["generate", model, "a", "--device", "abacus"], "abacus"),
        (["generate", model, "a", "--config", tmp_path / "typo.yaml"], "max_draft_length"),
        (["generate", model, "a", "--config", tmp_path / "broken.yaml"], "line 1"),
        (["generate", model, "a", "--drafter", tmp_path / "absent"], "absent is not a folder"),
        (["generate", model, "a", "--drafter", tmp_path / head.name], "cut short"),
        (["generate", tmp_path / model.name, "a"], "cut short"),
        (["bench", model, "--prompts", tmp_path / "prompts.jsonl"], "line 3 has no text"),
        (["distill", model, "--out", tmp_path, "--block-size", 3], "block_size doesn't apply"),
        (["distill", model, "--out", model], "isn't a distilled drafter"),
    ]:
        message = forerun(*arguments)
        assert cause in message
        assert "\n" not in message
