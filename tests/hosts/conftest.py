from importlib.util import find_spec

import pytest

if find_spec("vllm") is None:
    raise pytest.UsageError("run `make test-hosts`, which sets vLLM up")

from tests.hosts import engines


@pytest.fixture(scope="session")
def plain():
    """What vLLM gives by itself, for each of `engines.CASES`."""
    with engines.running_vllm() as llm:
        return {name: engines.generate_case(llm, name) for name in engines.CASES}
