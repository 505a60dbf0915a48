"""`forerun check`"""

import platform
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from forerun.cli.check_workloads import (
    HYBRID,
    TINY_MODELS,
    TOY_WORKERS,
    check_engine,
    check_in_toy_host,
    run_engine,
    run_small_kernels,
    run_toy_host,
    run_verifier,
)
from forerun.cli.options import Device
from forerun.kernels import backend
from forerun.testing.twins import Tally, beside_twins, launchers

Check = tuple[str, Callable[[], None]]


def check(device: Device = None) -> None:
    """Check the kernels and graphs on this machine, and print a report to paste into a bug."""
    start, chosen = time.perf_counter(), _choose(device)
    print(*_describe(chosen), "", sep="\n", flush=True)
    passed = []
    if backend.uses_triton(torch.empty(0, device=chosen)):
        print("Triton kernels beside their PyTorch twins")
        passed += check_kernels(list(workloads(chosen)))
    else:
        print("Not a CUDA device, so the Triton kernels and CUDA graphs are NOT checked.")
    print("\nSpeculation beside plain decoding, and graphs beside eager steps")
    passed += [_attempt(*each) for each in _comparisons(chosen)]
    seconds = time.perf_counter() - start
    print(f"\n{sum(passed)} of {len(passed)} checks passed in {seconds:.0f} s.")
    if not all(passed):
        sys.exit("forerun: error: a check failed, so don't trust the output on this device")


def check_kernels(workloads: list[Check]) -> list[bool]:
    """Prints how each workload and each launcher did, and returns which of them passed."""
    tallies: dict[str, Tally] = {}
    with beside_twins(tallies):
        passed = [_attempt(*each) for each in workloads]
    for name in launchers():
        if (tally := tallies.get(name)) is None:
            print(f"  not run {name}")
        else:
            summary = f"{tally.calls} calls, largest difference {tally.difference:.1e}"
            passed.append(_report(name, tally.fault, summary))
    return passed


def workloads(device: torch.device) -> Iterator[Check]:
    for family in TINY_MODELS:
        yield f"a tiny {family} in bfloat16", partial(run_engine, family, device)
    for name in TOY_WORKERS:
        yield f"{name} in the toy host", partial(run_toy_host, name, device)
    yield "the verifier's other rules", partial(run_verifier, device)
    yield "the other small kernels", partial(run_small_kernels, device)


def _comparisons(device: torch.device) -> Iterator[Check]:
    for name in TOY_WORKERS:
        yield f"{name} in the toy host", partial(check_in_toy_host, name, device)
    yield f"a tiny {HYBRID} in float32", partial(check_engine, device)


def _attempt(name: str, run: Callable[[], None]) -> bool:
    try:
        run()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        message = textwrap.shorten(str(error), 500)
        return _report(name, f"{type(error).__name__} at {place}: {message}")
    return _report(name, None)


def _report(name: str, fault: str | None, summary: str | None = None) -> bool:
    line = ": ".join(filter(None, [name, fault or summary]))
    print(f"  {'FAILED' if fault else 'ok':7} {line}", flush=True)
    return fault is None


def _choose(name: str | None) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["cpu", *(["cuda"] if count else []), *(f"cuda:{index}" for index in range(count))]
    if name is not None and name not in known:
        raise ValueError(f"--device is {name!r}, and this machine has {', '.join(known)}")
    return torch.device(name or ("cuda" if count else "cpu"))


def _describe(device: torch.device) -> Iterator[str]:
    installed = {each.name: each.version for each in distributions()}
    names = ("forerun", "torch", "triton", "transformers")
    yield ", ".join(f"{name} {installed.get(name, '(not installed)')}" for name in names)
    yield f"Python {platform.python_version()} on {platform.platform()}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        yield f"{device}: {name}, sm_{major}{minor}, CUDA {torch.version.cuda}"
    else:
        yield f"cpu: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
