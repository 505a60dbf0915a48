"""Runs the GPU's tests and benchmarks offline, the most valuable first, within a time limit.

For a machine with no network, run `python -m benchmarks.offline` beforehand and carry its files.
This module imports only the standard library, so that it can say what is missing.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
WHEELS, SITE = ROOT / ".peers/wheels", ROOT / ".peers/site"

CARRIED = ("pydantic", "nvtx", "llguidance")
"""Installed into `SITE` from `WHEELS`, if the machine lacks them."""
MODULES = ("torch", "triton", "pydantic", "nvtx", "transformers", "accelerate", "safetensors")
MODULES += ("jinja2", "yaml", "rich", "typer", "matplotlib", "pytest", "hypothesis", "scipy")
MODULES += ("psutil", "xxhash", "peft")

MINUTES = 20
PART_LIMIT_S = 470
GRACE_S = 8
"""A part is interrupted this long before it is killed, so that pytest can print its failures."""
SHOWN_LINES = 25
SANITIZER_TESTS = "tests/kernels/verify/test_sanitizer.py"


class Part(NamedTuple):
    """Arguments to Python, and the seconds that earlier parts must leave for it."""

    arguments: list[str]
    seconds: float = PART_LIMIT_S


def parts(out: Path, full: bool, rehearsal: bool) -> dict[str, Part]:
    """In the order to run them."""

    def benchmark(name: str, *options: str) -> list[str]:
        command = "rehearse" if rehearsal else "gpu"
        return ["-m", f"benchmarks.{name}", command, *options, f"--out={out}"]

    # Most of a GPU test's time goes on compiling, which more processes share.
    workers = ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
    pytest = ["-m", "pytest", "-m", "gpu and not demo_model", "--tb=short"]
    pytest += ["--collect-only", "-qq"] if rehearsal else ["-v", *workers]
    if full:
        steps = ("transformers", "batch-2-to-16", "batch-32-to-128", "long-context")
        return {
            "sanitizer": Part([*pytest, SANITIZER_TESTS]),
            "attention": Part(benchmark("attention", "--flex")),
            **{f"step-{name}": Part(benchmark("step", name)) for name in steps},
            **{
                f"verify-{vocab}-{batch}": Part(
                    benchmark("verify", f"--vocab={vocab}", f"--batch={batch}")
                )
                for vocab in (151_936, 32_000)
                for batch in (1, 8, 64, 256)
            },
        }
    brief = ["--vocab=151936", "--shape", "chain-7", "tree-32", "--acceptance=0.8", "--no-nvcc"]
    return {
        "smoke": Part(["-c", "from forerun.cli import main; main()", "check"], 110),
        "step-batch-1": Part(benchmark("step", "batch-1"), 190),
        "tests": Part([*pytest, "tests", f"--ignore={SANITIZER_TESTS}"], 280),
        "verify-1": Part(benchmark("verify", *brief, "--batch=1"), 110),
        "verify-256": Part(benchmark("verify", *brief, "--batch=256"), 110),
        "attention": Part(benchmark("attention"), 70),
        "step-batch-16-and-64": Part(benchmark("step", "batch-16-and-64"), 150),
        "sweep": Part(benchmark("sweep"), 180),
    }


def time_limits(chosen: dict[str, Part], seconds: float) -> Iterator[tuple[str, float]]:
    """Each part's limit, as its turn comes. It gets whatever time the earlier ones didn't use."""
    deadline, owed = time.monotonic() + seconds, sum(part.seconds for part in chosen.values())
    scale = min(1, seconds / owed)
    for name, part in chosen.items():
        owed -= part.seconds
        yield name, min(PART_LIMIT_S, deadline - time.monotonic() - owed * scale)


def run_part(name: str, arguments: list[str], limit: float, out: Path) -> bool:
    """Adds its output to gpu-check.log and its outcome to gpu-check.jsonl. Says if it passed."""
    print(f"{name}: at most {limit:.0f} s", flush=True)
    log, start = out / "gpu-check.log", time.monotonic()
    with log.open("a") as file:
        print(f"\n===== {name}: python {' '.join(arguments)}", file=file, flush=True)
        first_byte = file.tell()
        # In a session of its own, so that the compilers that it starts can be stopped with it.
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=_environment(),
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        outcome = "failed" if process.wait(max(limit - GRACE_S, 0)) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    result = {"part": name, "outcome": outcome, "seconds": round(time.monotonic() - start)}
    with (out / "gpu-check.jsonl").open("a") as file:
        print(json.dumps(result), file=file)
    lines = log.read_bytes()[first_byte:].decode(errors="replace").splitlines()
    # Records are in files of their own too.
    for line in [line for line in lines if not line.startswith("{")][-SHOWN_LINES:]:
        print(f"    {line[:160]}")
    print(f"{name}: {outcome} after {result['seconds']} s", flush=True)
    return outcome == "passed"


def missing_modules() -> list[str]:
    """What can't be imported, even after installing what was carried."""
    sys.path.append(str(SITE))
    if WHEELS.is_dir() and (absent := [name for name in CARRIED if not find_spec(name)]):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--upgrade"]
        subprocess.run([*pip, f"--find-links={WHEELS}", f"--target={SITE}", *absent], check=False)
        sys.path_importer_cache.pop(str(SITE), None)
    return [name for name in MODULES if not find_spec(name)]


def _environment() -> dict[str, str]:
    paths = [ROOT / "src", SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
    path = os.pathsep.join(map(str, paths))
    return {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the results' folder")
    parser.add_argument("--minutes", type=float, help=f"in all; {MINUTES} unless --full")
    parser.add_argument("--full", action="store_true", help="the full grid, and the sanitizer")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on any device")
    options = parser.parse_args()
    if missing := missing_modules():
        raise SystemExit(
            f"{sys.executable} can't import {', '.join(missing)}. Install Forerun's [dev] extra. "
            f"`make gpu-prepare`, on a machine with a network, gathers {', '.join(CARRIED)}."
        )
    out = options.out.resolve()
    known = parts(out, options.full, options.rehearse)
    if unknown := set(options.parts) - set(known):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(known)}")
    if options.minutes is not None and not options.minutes > 0:
        parser.error(f"--minutes must be above 0, got {options.minutes}")
    probe = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    start = time.monotonic()
    if not options.rehearse and subprocess.run(probe, env=_environment()).returncode:
        parser.error("PyTorch sees no CUDA device; --rehearse runs without one")
    if not any(ROOT.glob(".peers/archives/*.zip")):
        print("The verifier will be timed without peers: `make gpu-prepare` fetches them.")

    chosen = {name: known[name] for name in options.parts or known}
    minutes = options.minutes or (len(chosen) * PART_LIMIT_S / 60 if options.full else MINUTES)
    out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {out}", flush=True)
    limits = time_limits(chosen, 60 * minutes - (time.monotonic() - start))
    failed = [name for name, s in limits if not run_part(name, chosen[name].arguments, s, out)]
    if failed:
        raise SystemExit(f"Did not pass: {', '.join(failed)}. See {out / 'gpu-check.log'}")


if __name__ == "__main__":
    main()
