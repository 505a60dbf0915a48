"""The draft model benchmark's own logic. No time is looked at."""

import json
from contextlib import ExitStack

import pytest
import torch

from benchmarks.engines.draft_model import report
from tests.models import tiny_model, tiny_tokenizer


def record(contender, prompt, tokens, decode_seconds, cut_short=False):
    place = {"file": "a", "prompt": prompt, "task": "qa", "temperature": 0}
    times = {"prefill_seconds": 2, "decode_seconds": decode_seconds, "decode_steps": 4}
    sizes = {"tokens": tokens, "first_tokens": 1, "cut_short": cut_short}
    return {"contender": contender} | place | times | sizes


def test_contenders_are_compared_on_shared_prompts_and_equal_lengths():
    compared = report.compare(
        [
            record(report.OURS, 0, tokens=21, decode_seconds=1),
            record(report.OURS, 1, tokens=9, decode_seconds=5),
            record("cut short", 0, tokens=5, decode_seconds=1, cut_short=True),
        ]
    )
    assert compared[report.OURS][:2] == (2, (3, 28 / 6, 3.5))
    assert compared["cut short"] == (1, (21 / 7, 4, 1), (7, 20, 5))


def test_a_run_goes_on_from_where_it_stopped(tmp_path):
    pytest.importorskip("gguf")
    from benchmarks.engines.draft_model.__main__ import ASSISTED, Race, parse_arguments

    model, prompts, out = (str(tmp_path / name) for name in ("model", "prompts.txt", "out.json"))
    tiny_model(dtype=torch.bfloat16, vocab_size=257).save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    words = [prompts, "--model", model, "--drafter", model, "--out", out, "--max-tokens", "6"]
    words += ["--plain-tokens", "3", "--transformers-every", "2", "--skip", "n-gram.* at 0.7"]
    race = Race(parse_arguments(words), ExitStack())
    line_up = race.line_up()
    first = list(next(race.run(line_up)))
    *_, records = race.run(line_up)
    assert records[:4] == first
    assert records == json.loads((tmp_path / "out.json").read_text())["records"]
    counts = {name: sum(one["contender"] == name for one in records) for name in line_up}
    assert counts == {report.OURS: 4, "Forerun, n-gram tree": 2, report.PLAIN: 4, ASSISTED: 2}
    assert sum(line.startswith(f"| {ASSISTED} | 1 |") for line in report.tables(records)) == 2
