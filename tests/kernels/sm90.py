"""Compiles kernels to H100 machine code, on a machine with no GPU.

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

from forerun.kernels import backend

SHARED_MEMORY_LIMIT = 227 * 1024


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)


def check(case, *args, **kwargs):
    """Fails unless `case` launches kernels that compile, fit and don't spill. Returns them."""
    launches = compile_launches(case, *args, **kwargs)
    assert launches, f"{case.__name__} launched no Triton kernel"
    for launch in launches:
        assert launch.spilled_bytes == 0, f"spills registers: {launch}"
        assert launch.shared_bytes <= SHARED_MEMORY_LIMIT, f"too much shared memory: {launch}"
    return launches


def compile_launches(case, *args, **kwargs):
    """The launches that `case(*args, **kwargs)` makes, in order."""
    pytest.importorskip("triton")
    return _compiler_process().submit(_compile, case, args, kwargs).result()


@functools.cache
def _compiler_process():
    # Triton chooses between interpreting and compiling as it is imported, so once per process.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


def _compile(case, args, kwargs):
    import triton
    from triton.backends.compiler import GPUTarget

    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(hopper)
    launches = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        launches.append(_describe(compiled, () if callable(grid) else tuple(grid)))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backend, "uses_triton", return_value=True),
    ):
        try:
            case(*args, **kwargs)
        except triton.TritonError as error:
            # Triton's errors don't survive pickling. Their traceback comes back as text.
            raise RuntimeError(f"{case.__name__} does not compile for sm_90") from error
    return launches


def _describe(compiled, grid):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    shared = compiled.metadata.shared
    return Launch(compiled.name, grid, int(registers), int(stack), shared, compiled.asm["ptx"])
