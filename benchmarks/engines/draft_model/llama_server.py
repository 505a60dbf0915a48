"""llama.cpp's own server, started on this machine's loopback address."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

HOST = "127.0.0.1"
START_SECONDS = 600


@contextmanager
def llama_server(program: Path, options: Sequence[object], log: Path) -> Iterator[str]:
    """Gives the server's address, once it has loaded its models."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [str(word) for word in (program, *options, "--host", HOST, "--port", port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            address, deadline = f"http://{HOST}:{port}", time.monotonic() + START_SECONDS
            while not _is_up(address):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{program} didn't start: see {log}")
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


def ask(address: str, route: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"{address}/{route}", data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


def _is_up(address: str) -> bool:
    with suppress(OSError):
        return ask(address, "health")["status"] == "ok"
    return False
