"""The hardware and the versions that a figure depends on."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import torch


def describe_machine(device: str = "cpu") -> str:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        cpu_info = Path("/proc/cpuinfo")
        named = cpu_info.exists() and re.search(r"model name\s*: (.+)", cpu_info.read_text())
        hardware = f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"
    # Of two on the path, the first is the one that is imported.
    installed = {each.name: each.version for each in reversed([*distributions()])}
    libraries = [name for name in ("torch", "triton", "transformers") if name in installed]
    return ", ".join([hardware, *(f"{name} {installed[name]}" for name in libraries)])
