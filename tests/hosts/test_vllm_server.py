"""`vllm serve` on two tensor-parallel ranks, as an OpenAI client sees it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import openai
import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import AutoModelForCausalLM

from tests.hosts.engines import (
    MODEL,
    NEW_TOKENS,
    QUESTIONS,
    ROOT,
    SETTINGS,
    generate_ours,
    tokenizer,
)

pytestmark = pytest.mark.demo_model
DOCUMENTED = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]


def save_with_even_heads(folder):
    """The demo model has 3 KV heads, which two ranks can't share. A zero fourth does nothing."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for layer in model.model.layers:
        attention = layer.self_attn
        for name, padding in {
            "q_proj": (0, 0, 0, 192),
            "k_proj": (0, 0, 0, 64),
            "v_proj": (0, 0, 0, 64),
            "o_proj": (0, 192),
        }.items():
            weight = getattr(attention, name).weight
            weight.data = F.pad(weight.data, padding)
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def wait_until(is_done, seconds):
    for _ in range(seconds * 2):
        if is_done():
            return
        time.sleep(0.5)
    pytest.fail(f"still waiting after {seconds} s")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    save_with_even_heads(folder)
    (folder / "spec.yaml").write_text(DOCUMENTED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    speculation = {"method": "forerun", "speculator_options": {"config": str(folder / "spec.yaml")}}
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in SETTINGS.items()
        if name != "model"
    ]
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
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", http_client=direct)

    def ask(question, **options):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS} | options
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model="demo", messages=messages, **options)

    return ask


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
