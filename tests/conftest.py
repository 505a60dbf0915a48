import os

import pytest
import torch

from forerun.kernels import backend

HAS_GPU = torch.cuda.is_available()

# Triton reads this as each kernel is defined, which is on its launcher's first call.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# The tests' tensors are tiny, and pytest-xdist already fills the cores.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on each back end, and gives the device for its tensors."""
    if request.param == "interpreter":
        if HAS_GPU:
            pytest.skip("Triton compiles for the GPU in this process")
        pytest.importorskip("triton")
        monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def native_device(request):
    """Like `device`, for tests that are too large for the interpreter."""
    return torch.device(request.param)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
