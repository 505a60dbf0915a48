import importlib

import pytest

from tests.publishers.conftest import PACKAGES


@pytest.mark.parametrize(
    "name",
    ["dflash.model", "modelopt.torch.speculative", "specforge.modeling.draft", "speculators"],
)
def test_the_oracle_is_the_pinned_copy(name):
    assert importlib.import_module(name).__file__.startswith(str(PACKAGES))
