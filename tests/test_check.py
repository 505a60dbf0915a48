"""`forerun check`: what it says on a CPU, and that planted faults fail it."""

import itertools
from functools import partial

import pytest
import torch

from forerun import NGramWorker
from forerun.cli import check_workloads
from forerun.cli.check import check, check_kernels, workloads
from forerun.kernels import backend
from forerun.kernels.layer import gated_silu
from forerun.testing.twins import beside_twins, launchers

interpreter_only = pytest.mark.parametrize("device", ["interpreter"], indirect=True)


def test_it_passes_and_says_what_it_could_not_check(native_device, capsys):
    check(native_device.type)
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}" in report
    assert "FAILED" not in report
    assert ("Triton kernels and CUDA graphs are NOT checked" in report) == (
        native_device.type == "cpu"
    )


def test_a_graph_that_replays_a_stale_value_fails_it(monkeypatch, capsys):
    draft, steps = NGramWorker.draft, itertools.count()

    def drafts_from_python_state(worker, step, drafter):
        drafts = draft(worker, step, drafter)
        if drafts is not None:
            drafts.tokens[:, 0] = next(steps) % 12
        return drafts

    workers = {"n-grams": check_workloads.TOY_WORKERS["n-grams"]}
    monkeypatch.setattr("forerun.cli.check.TOY_WORKERS", workers)
    monkeypatch.setattr(NGramWorker, "draft", drafts_from_python_state)
    with pytest.raises(SystemExit, match="a check failed"):
        check("cpu")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert "n-grams in the toy host" in line
    assert "graph replay gives other" in line


def test_an_absent_device_is_refused():
    with pytest.raises(ValueError, match="this machine has cpu"):
        check("cuda:99")


class Faulty:
    """PyTorch's back end in the place of Triton's, with one function spoilt."""

    def __init__(self, name, spoil, twin, tensor):
        self._name, self._spoil, self._twin = name, spoil, twin

    def __getattr__(self, name):
        function = getattr(self._twin, name)
        return partial(self._spoil, function) if name == self._name else function


def ten_percent_too_large(function, *arguments):
    return function(*arguments) * 1.1


def does_nothing(function, *arguments):
    return None


def never_writes(function, *arguments):
    return lambda: None


def takes_token_zero(function, *arguments):
    function(*arguments)
    arguments[-1].zero_()


@pytest.mark.parametrize(
    ("launcher", "spoil"),
    [
        ("attention.paged_attention", ten_percent_too_large),
        ("attention.move_path", does_nothing),
        ("recurrent.stage_states", never_writes),
        ("verify.sample_drafts", takes_token_zero),
    ],
)
def test_a_wrong_kernel_fails_it_by_name(monkeypatch, capsys, launcher, spoil):
    pytest.importorskip("triton")
    monkeypatch.setattr(check_workloads, "PROMPT_LENGTHS", (3, 5, 9))
    monkeypatch.setattr(backend, "choose", partial(Faulty, launcher.split(".")[1], spoil))
    run = partial(check_workloads.run_engine, check_workloads.HYBRID)
    run = check_workloads.run_verifier if launcher.startswith("verify") else run
    assert not all(check_kernels([("a workload", partial(run, torch.device("cpu")))]))
    failed = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    # The workload may fail too, on what the kernel left.
    assert [name for name in failed if "." in name] == [f"{launcher}:"]


def test_its_workloads_reach_every_kernel(monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(backend, "choose", partial(Faulty, None, None))
    assert all(check_kernels(list(workloads(torch.device("cpu")))))
    assert "not run" not in capsys.readouterr().out
    assert {"verify.verify", "attention.paged_attention", "recurrent.scan"} <= set(launchers())


@interpreter_only
def test_a_real_kernel_is_compared_with_its_twin(device, monkeypatch):
    from forerun.kernels.layer import torch_backend

    rows = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    with beside_twins(tallies := {}):
        gated_silu(rows)
        assert tallies["layer.gated_silu"].fault is None
        monkeypatch.setattr(torch_backend, "gated_silu", lambda rows: rows[:, :32] * rows[:, 32:])
        gated_silu(rows)
    assert tallies["layer.gated_silu"].fault.startswith("in call 2, its result")
