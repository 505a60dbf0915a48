"""`sglang serve` on the demo model in float32."""

import json
import math
import multiprocessing
import os
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import psutil
from huggingface_hub import snapshot_download
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

from tests.hosts.demo import MODEL, NEW_TOKENS, ROOT, prompts
from tests.hosts.serving import flags_of, free_port, wait_until

MAX_LEN, POOL_BYTES = 128, 2**26
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_prefill_cuda_graph": True,
    "disable_decode_cuda_graph": True,
    "context_length": MAX_LEN,
    "max_running_requests": 4,
    # Below every prompt's length, so that all prefill is chunked.
    "chunked_prefill_size": 32,
    "enable_custom_logit_processor": True,
    "sleep_on_idle": True,
}

# Imports take most of a start's time, so servers are forked from one process that has done them.
_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    [
        "sglang.srt.entrypoints.http_server",
        "sglang.srt.managers.tp_worker",
        "sglang.srt.models.registry",
        "forerun.integrations.loading",
        __name__,
    ]
)
os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads don't survive a fork


@cache
def model_folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def speculating(config, folder):
    """The variables that ask for this config."""
    (folder / "spec.json").write_text(json.dumps(config))
    return {
        "FORERUN_CONFIG": str(folder / "spec.json"),
        "FORERUN_IMPORTS": "examples.custom_worker",
    }


class BanRecentTokens(CustomLogitProcessor):
    """It reads the request's output, so it can't judge a draft's row. It can also spoil a row."""

    def __call__(self, logits, all_params):
        for row, params in zip(logits, all_params, strict=True):
            output = params["__req__"].output_ids
            row[list(output[-3:])] = -math.inf
            if len(output) == params["spoil"]:
                row[:] = math.nan
        return logits


def _serve(arguments, variables, log, forks):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables, PYTHONPATH=f"{ROOT / 'src'}:{ROOT}")
    if not forks:
        command = Path(sys.executable).with_name("sglang")
        os.execv(command, [command, *arguments])
    from sglang.cli.main import main
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    # On a CPU it would take most of the memory that happens to be free.
    KVCacheConfigurator._profile_available_bytes = lambda *_: POOL_BYTES
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv[1:] = arguments
    main()


class Server:
    def __init__(self, port, log):
        self.address, self.log = f"http://127.0.0.1:{port}", log
        self.http = httpx.Client(base_url=self.address, trust_env=False, timeout=900)

    def post(self, token_ids=None, extra=None, **params):
        params = {"temperature": 0, "max_new_tokens": NEW_TOKENS} | params
        body = {"input_ids": token_ids or prompts(), "sampling_params": params} | (extra or {})
        return self.http.post("/generate", json=body)

    def generate(self, *arguments, **params):
        reply = self.post(*arguments, **params)
        assert reply.is_success, reply.text
        return reply.json()

    def forget(self):
        """Empties the radix cache."""
        wait_until(lambda: self.http.post("/flush_cache").is_success, 60)


@contextmanager
def running_sglang(config=None, variables=None, forks=True, **settings):
    """Without `forks`, it is the installed command that runs, and spawns its own processes."""
    port, variables = free_port(), variables or {}
    settings = {"model_path": model_folder()} | SETTINGS | settings
    settings |= {"host": "127.0.0.1", "port": port, "served_model_name": "demo"}
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "log")
        log.touch()
        if config is not None:
            variables = speculating(config, Path(name)) | variables
            settings["speculative_algorithm"] = "FORERUN"
        arguments = ["serve", "--skip-server-warmup", *flags_of(settings)]
        process = _FORKING.Process(target=_serve, args=(arguments, variables, log, forks))
        process.start()

        def is_up():
            assert process.is_alive(), "SGLang has stopped"
            return "ready to roll" in (text := log.read_text()) and "Uvicorn running" in text

        try:
            wait_until(is_up, 900)
            yield Server(port, log)
        except Exception as error:
            error.add_note(log.read_text())
            raise
        finally:
            if process.is_alive():
                for each in psutil.Process(process.pid).children(recursive=True):
                    each.kill()
            process.kill()


def tokens_of(results):
    return [result["output_ids"] for result in results]


def reported(results, name):
    return [result["meta_info"][name] for result in results]


def steps_of(results):
    return reported(results, "spec_verify_ct")
