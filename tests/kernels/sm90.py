"""Compiles kernels to machine code, for an H100 unless told otherwise, on a machine with no GPU.

A case is a module-level function that calls launchers on CPU tensors of realistic shapes
(`torch.empty` will do, as nothing runs). Each launch is compiled exactly as it is specialised:

    def greedy(batch):
        verify(torch.empty(batch, 4, 32_000), ...)

    @pytest.mark.parametrize("batch", [1, 64])
    def test_greedy_compiles(batch):
        sm90.check(greedy, batch)
"""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pytest

from forerun.kernels import backend, devices

# Of an A100, an L4, an H100, a B200 and an RTX 5090.
LIMITS = {
    80: devices.DeviceLimits(163 * 1024, 108),
    89: devices.DeviceLimits(99 * 1024, 58),
    90: devices.H100,
    100: devices.DeviceLimits(227 * 1024, 148),
    120: devices.DeviceLimits(99 * 1024, 170),
}


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    ptx: str = field(repr=False)


def check(case, *args, **kwargs):
    """Fails unless `case` launches kernels that compile, fit and don't spill. Returns them."""
    launches = compile_launches(case, *args, **kwargs)
    assert launches, f"{case.__name__} launched no Triton kernel"
    for launch in launches:
        assert launch.spilled_bytes == 0, f"spills registers: {launch}"
        assert launch.shared_bytes <= LIMITS[90].shared_bytes, f"too much shared memory: {launch}"
    return launches


def compile_launches(case, *args, arch=90, **kwargs):
    """The launches that `case(*args, **kwargs)` makes, in order."""
    pytest.importorskip("triton")
    return _compiler_process().submit(_compile, arch, case, args, kwargs).result()


@functools.cache
def _compiler_process():
    # Triton chooses between interpreting and compiling as it is imported, so once per process.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(arch, case, args, kwargs):
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    launches = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        launches.append(_describe(compiled, () if callable(grid) else tuple(grid)))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(devices, "limits", return_value=LIMITS[arch]),
    ):
        try:
            case(*args, **kwargs)
        except triton.TritonError as error:
            # Triton's errors don't survive pickling. Their traceback comes back as text.
            raise RuntimeError(f"{case.__name__} does not compile for sm_{arch}") from error
    return launches


def _describe(compiled, grid):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    memory = compiled.metadata.shared, compiled.metadata.tmem_size or 0
    return Launch(compiled.name, grid, int(registers), int(stack), *memory, compiled.asm["ptx"])
