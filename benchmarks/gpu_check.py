"""Runs every GPU test and benchmark offline, in parts, and writes the results to `results/`.

    python -m benchmarks.gpu_check [PART ...]

Fetch the peers first, on a machine with a network: `python -m benchmarks.verify fetch`.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.step.cases import PARTS as STEP_PARTS
from benchmarks.verify.cases import BATCHES, VOCABS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PART_LIMIT_S = 470
VERIFIER_TESTS = "tests/kernels/verify"
SANITIZER_TESTS = f"{VERIFIER_TESTS}/test_sanitizer.py"


def parts() -> dict[str, list[str]]:
    """Each part's arguments to Python, in the order to run them."""
    # Most of a GPU test's time goes on compiling, which more processes share.
    workers = ["-n", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") else []
    pytest = ["-m", "pytest", "-q", "-m", "gpu and not demo_model", *workers]
    benchmark = ["-m", "benchmarks.verify"]
    return {
        "tests-verify": [*pytest, VERIFIER_TESTS, f"--ignore={SANITIZER_TESTS}"],
        "tests-other": [*pytest, "tests", f"--ignore={VERIFIER_TESTS}"],
        "tests-sanitizer": [*pytest, SANITIZER_TESTS],
        "attention": ["-m", "benchmarks.attention", "gpu"],
        **{f"step-{part}": ["-m", "benchmarks.step", "gpu", part] for part in STEP_PARTS},
        "build-peers": [*benchmark, "rehearse"],
        **{
            f"verify-{vocab}-{batch}": [*benchmark, "gpu", f"--vocab={vocab}", f"--batch={batch}"]
            for vocab in VOCABS
            for batch in BATCHES
        },
    }


def run_part(name: str, arguments: list[str]) -> bool:
    """Writes `results/gpu-check-NAME.json`, and says whether the part passed."""
    RESULTS.mkdir(exist_ok=True)
    junit = RESULTS / f"gpu-check-{name}.xml"
    junit.unlink(missing_ok=True)
    command = [sys.executable, *arguments]
    if "pytest" in arguments:
        command.append(f"--junitxml={junit}")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    start = time.monotonic()
    # In a session of its own, so that the compilers it starts can be stopped with it.
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            outcome = "failed" if process.wait(PART_LIMIT_S) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    result = {"part": name, "outcome": outcome, "seconds": round(time.monotonic() - start)}
    print(result, flush=True)
    tests = _test_outcomes(junit) if junit.exists() else {}
    (RESULTS / f"gpu-check-{name}.json").write_text(json.dumps(result | {"tests": tests}, indent=1))
    return outcome == "passed"


def _test_outcomes(junit: Path) -> dict[str, str]:
    outcomes = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        marks = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = marks[0] if marks else "passed"
    return outcomes


def main() -> None:
    known = parts()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default all: {', '.join(known)}")
    chosen = parser.parse_args().parts or list(known)
    if unknown := set(chosen) - set(known):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    failed = [name for name in chosen if not run_part(name, known[name])]
    if failed:
        raise SystemExit(f"Did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
