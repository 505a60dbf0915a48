"""`vllm serve` on two tensor-parallel ranks, as an OpenAI client sees it."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.hosts.demo import NEW_TOKENS, QUESTIONS, ROOT, save_with_even_heads
from tests.hosts.engines import SETTINGS, generate_ours
from tests.hosts.serving import asking, flags_of, free_port, wait_until

pytestmark = pytest.mark.demo_model
DOCUMENTED = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    save_with_even_heads(folder)
    (folder / "spec.yaml").write_text(DOCUMENTED)
    port = free_port()
    speculation = {"method": "forerun", "speculator_options": {"config": str(folder / "spec.yaml")}}
    flags = flags_of(SETTINGS | {"model": None})
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags),
        *("--host=127.0.0.1", f"--port={port}", "--served-model-name=demo"),
        *("--tensor-parallel-size=2", "--per-request-spec-decode-metrics=summary"),
        *("--speculative-config", json.dumps(speculation)),
    ]
    log = folder / "log"
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

    def is_up():
        assert server.poll() is None, log.read_text()
        return "Application startup complete" in log.read_text()

    try:
        wait_until(is_up, 900)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            server.wait(60)
        server.kill()


@pytest.fixture(scope="module")
def ask(address):
    return asking(address)


def metric(address, name):
    text = build_opener(ProxyHandler({})).open(f"{address}/metrics").read().decode()
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)[1])


def texts_of(results):
    return [result.outputs[0].text for result in results]


def test_concurrent_requests_get_the_plain_text_in_our_engines_steps(ask, plain):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, QUESTIONS))
    assert [reply.choices[0].message.content for reply in replies] == texts_of(plain["greedy"])
    steps = [reply.metrics["speculative_decoding"]["num_spec_steps"] for reply in replies]
    assert steps == [result.stats.steps for result in generate_ours(yaml.safe_load(DOCUMENTED))]


def test_a_stream_adds_up_to_the_plain_text(ask, plain):
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(QUESTIONS[0], stream=True)]
    assert "".join(pieces) == texts_of(plain["greedy"])[0]
    assert 2 < len(pieces) < NEW_TOKENS


def test_a_disconnect_ends_its_request_and_no_other(ask, address, plain):
    before = metric(address, "generation_tokens_total")
    with ask(QUESTIONS[2], stream=True, max_tokens=80, extra_body={"ignore_eos": True}) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert ask(QUESTIONS[1]).choices[0].message.content == texts_of(plain["greedy"])[1]
    wait_until(lambda: metric(address, "num_requests_running") == 0, 60)
    assert metric(address, "generation_tokens_total") - before < 80
