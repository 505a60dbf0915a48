import functools

import pytest

from tests.families.published import Published


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives a family's tiny checkpoint, and the folder that holds it. Neither may be changed."""

    @functools.cache
    def checkpoint(model_type, num_modules=1):
        tiny = Published(model_type, num_modules)
        return tiny, tiny.write(tmp_path_factory.mktemp(model_type))

    return checkpoint
