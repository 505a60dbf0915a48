from importlib.util import find_spec

import pytest

# Each engine has an environment of its own.
_ENGINES = ("vllm", "sglang")
collect_ignore_glob = [f"test_{name}*" for name in _ENGINES if find_spec(name) is None]
if len(collect_ignore_glob) == len(_ENGINES):
    raise pytest.UsageError("run `make test-hosts`, which sets vLLM and SGLang up")


@pytest.fixture(scope="session")
def plain():
    """What vLLM gives by itself, for each of `engines.CASES`."""
    from tests.hosts import engines

    with engines.running_vllm() as llm:
        return {name: engines.generate_case(llm, name) for name in engines.CASES}
