"""Starting and reaching a server on loopback."""

import socket
import time

import openai
import pytest

from tests.hosts.demo import NEW_TOKENS


def flags_of(settings):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in settings.items()
        if value is not None
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_until(is_done, seconds):
    for _ in range(seconds * 2):
        if is_done():
            return
        time.sleep(0.5)
    pytest.fail(f"still waiting after {seconds} s")


def asking(address):
    """A function that puts a question to the model called "demo", through an OpenAI client."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", http_client=direct)

    def ask(question, **options):
        options = {"temperature": 0, "max_tokens": NEW_TOKENS} | options
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model="demo", messages=messages, **options)

    return ask
