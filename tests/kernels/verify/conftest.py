import warnings

import pytest
import torch

from forerun.kernels.verify import schedule


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fills every output and scratch buffer with rubbish, so that none is read before written."""
    empty = torch.empty

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.numel() < 2**24:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 77)
        return tensor

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.fixture
def set_schedule(monkeypatch):
    """Picks one of the Triton schedules, with tiles so small that tiny rows are split."""

    def set_schedule(name):
        monkeypatch.setattr(schedule, "TILE_BLOCKS", 2)
        monkeypatch.setattr(schedule, "walks_serially", lambda *shape: name == "serial")
        monkeypatch.setattr(schedule, "skips_rows", lambda programs: name == "skipping")
        schedule.configure.cache_clear()

    yield set_schedule
    schedule.configure.cache_clear()


@pytest.fixture(autouse=True)
def quiet_numpy():
    """The interpreter is NumPy, which remarks on the arithmetic of masked lanes and bad rows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "invalid value|divide by zero|overflow|All-NaN")
        yield
