"""Lets these tests import the packages that `make test-publishers` installs."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

PACKAGES = Path(sys.prefix) / "publishers"

if not PACKAGES.is_dir():
    raise pytest.UsageError("run `make test-publishers`, which installs the publishers' packages")
# Last, so that nothing in there replaces a package of ours.
sys.path.append(str(PACKAGES))
# speculators' models import one type from its data loader, which needs datasets and openai.
sys.modules["speculators.train.data"] = SimpleNamespace(BatchType=dict)


@pytest.fixture(autouse=True)
def _eager():
    """The publishers wrap their modules in `torch.compile`, which would take minutes."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
