"""The driver of `make gpu-check`, and the results that it gathers. No time is measured."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import gpu_check, sweep
from benchmarks.results import Results, read_latest


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("", "passed"), ("exit(3)", "failed"), ("while True: pass", "timed out")],
)
def test_a_part_keeps_its_output_however_it_ends(tmp_path, monkeypatch, code, outcome):
    wait = subprocess.Popen.wait

    def times_out_once_it_has_printed(process, timeout=None):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        while "42" not in (tmp_path / "gpu-check.log").read_text():
            assert process.poll() is None
        raise subprocess.TimeoutExpired(process.args, timeout)

    if outcome == "timed out":
        monkeypatch.setattr(subprocess.Popen, "wait", times_out_once_it_has_printed)
    passed = gpu_check.run_part("toy", ["-c", f"print(6 * 7)\n{code}"], 400, tmp_path)
    assert passed == (outcome == "passed")
    assert json.loads((tmp_path / "gpu-check.jsonl").read_text())["outcome"] == outcome
    assert "42" in (tmp_path / "gpu-check.log").read_text()


@pytest.mark.parametrize("minutes", [gpu_check.MINUTES, 9])
@pytest.mark.parametrize("fraction_used", [1, 0.1])
def test_every_part_gets_its_turn_within_the_limits(tmp_path, monkeypatch, minutes, fraction_used):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(gpu_check, "time", clock)
    parts = gpu_check.parts(tmp_path, full=False, rehearsal=False)
    assert list(parts)[:3] == ["smoke", "step-batch-1", "tests"]
    for name, limit in gpu_check.time_limits(parts, 60 * minutes):
        assert parts[name].seconds * minutes / gpu_check.MINUTES - 1e-6 <= limit < 8 * 60
        clock.now += limit * fraction_used
    assert clock.now <= 60 * minutes + 1e-6


def test_it_names_what_is_missing_before_it_imports_anything():
    # -S leaves out site-packages, and with them every dependency.
    code = "from benchmarks import gpu_check as g; g.WHEELS = g.SITE = g.ROOT / 'none'; g.main()"
    result = subprocess.run(
        [sys.executable, "-S", "-E", "-c", code], cwd=gpu_check.ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "can't import torch, triton, pydantic, nvtx" in result.stderr


def test_a_case_that_is_measured_again_counts_once(tmp_path):
    for case, time in [("a", 1), ("b", 2), ("a", 3)]:
        Results(tmp_path / "new", "toy", "cpu").add({"case": case, "time": time})
    _, records = read_latest(tmp_path / "new/toy.jsonl", ["case"])
    assert records == [{"case": "a", "time": 3}, {"case": "b", "time": 2}]


def test_the_sweep_names_the_fastest_value_that_is_right():
    scores = {"present": {"graph_us": 12}, "2": {"error": "wrong"}, "8": {"graph_us": 8}}
    assert sweep.verdict({"constant": "N", "scores": scores}) == "N: 8 is 1.50 times as fast"


def test_the_sweep_names_constants_that_exist():
    for constant in sweep.constants():
        assert constant.present not in constant.values
        with constant.use(constant.values[0]):
            pass
