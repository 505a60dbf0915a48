from contextlib import contextmanager

import pytest
import torch

from forerun.kernels import backend
from forerun.kernels.layer import gated_silu
from forerun.kernels.layout import RowLayout
from forerun.kernels.recurrent import RecurrentPass


def convolve_and_commit(device):
    slots = torch.zeros(1, dtype=torch.long, device=device)
    inputs, windows = torch.ones(2, 4, device=device), torch.zeros(1, 1, 4, device=device)
    recurrence = RecurrentPass(RowLayout.uniform(slots, slots, 2))
    recurrence.convolve(inputs, inputs.T, None, windows)
    recurrence.commit(slots[:, None], slots == 0)
    return gated_silu(inputs), windows


def test_each_launch_selects_its_tensors_device_even_if_deferred(monkeypatch):
    pytest.importorskip("triton")
    from triton.runtime import KernelInterface

    selected, launches = [], []

    @contextmanager
    def device_of(tensor):
        selected.append(tensor)
        yield
        selected.pop()

    def launcher(kernel, grid):
        return lambda **arguments: launches.append((kernel.fn.__name__, len(selected)))

    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    convolve_and_commit("cpu")
    names = ["convolve_kernel", "commit_windows_kernel", "gated_silu_kernel"]
    assert launches == [(name, 1) for name in names]


@pytest.mark.gpu
def test_kernels_run_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    results = [each.cpu() for each in convolve_and_commit("cuda:1")]
    torch.testing.assert_close(results, list(convolve_and_commit("cpu")))
