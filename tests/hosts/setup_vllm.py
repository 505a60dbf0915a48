"""Sets vLLM up for this CPU, in an environment that also sees this interpreter's packages.

    python tests/hosts/setup_vllm.py DIRECTORY

vLLM's own CPU build fetches oneDNN and triton-cpu from outside PyPI. This one needs only its source
distribution and g++, on x86-64. Its Python is used as published. Of its C++, only what a small
Llama needs is compiled, and its Triton kernels run in Triton's interpreter.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from environment import create, install_forerun, pip

VERSION = "0.36.0"
SOURCES = (
    *("activation", "layernorm", "pos_encoding", "utils"),
    *("cpu_attn", "cpu_isa", "sampling_kernels", "topk_topp_exact"),
)
HEAD_SIZE = 64

# Every process of the environment starts with these. vLLM then looks for no address of its own,
# and reports to no one.
VARIABLES = {
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

# vLLM asks only whether Triton has a back end called "cpu". The interpreter never uses one.
TRITON_BACKEND = {
    # The interpreter turns a scalar comparison into integers when it broadcasts it, and then
    # refuses it as a mask. vLLM's own n-grams need one. It also spends a quarter of its time on
    # checks for overflow, whose results it ignores.
    "__init__.py": """
def mend():
    from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)
    splat = InterpreterBuilder.create_splat

    def keep_bool(self, kind, scalar):
        block = splat(self, kind, scalar)
        if scalar.data.dtype == bool:
            block.data = block.data.astype(bool)
        return block

    InterpreterBuilder.create_splat = keep_bool
""",
    "compiler.py": """
from triton.backends import compiler

class Backend(compiler.BaseBackend):
    supports_target = staticmethod(lambda target: False)
Backend.__abstractmethods__ = frozenset()
""",
    "driver.py": """
from triton.backends import driver

class Driver(driver.DriverBase):
    is_active = staticmethod(lambda: False)
Driver.__abstractmethods__ = frozenset()
""",
}


def download(home, source):
    """pip has no way to fetch a source distribution without building its metadata. That fails, for
    want of vLLM's build tools, and leaves it unpacked."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ("--no-deps", "--no-binary=vllm", "--no-build-isolation", "--no-clean")
        attempt = pip(
            home,
            *("download", *flags, f"--dest={scratch}", f"vllm=={VERSION}"),
            env={**os.environ, "TMPDIR": scratch},
            check=False,
            capture_output=True,
            text=True,
        )
        unpacked = list(Path(scratch).glob("pip-download-*/vllm*/csrc"))
        if not unpacked:
            sys.exit(attempt.stderr)
        shutil.move(unpacked[0].parent, source)


def compile_operators(source):
    import torch
    from torch.utils import cpp_extension

    cpu = source / "csrc/cpu"
    generate = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(
        HEAD_DIMS_32=[HEAD_SIZE], HEAD_DIMS_16=[], ISA_FOR_32=["VEC"], ISA_FOR_FP8=["VEC"]
    )
    (cpu / "cpu_attn_dispatch_generated.h").write_text(generate())

    # An operator that isn't compiled loses its binding, and vLLM then uses PyTorch's.
    code = "".join((cpu / f"{name}.cpp").read_text() for name in SOURCES)
    defined = set(re.findall(r"^\w[^\n(]*?(\w+)\(", code, re.MULTILINE))
    bindings = re.sub(
        r"ops\.(?:def|impl)\([^;]*?&(?:\w+::)?(\w+)\);",
        lambda binding: binding[0] if binding[1] in defined else "",
        (cpu / "torch_bindings.cpp").read_text(),
    )
    # One unit, since most of the time goes on PyTorch's headers.
    unit = cpu / "unit.cpp"
    unit.write_text("".join(f'#include "{name}.cpp"\n' for name in SOURCES) + bindings)

    features = ["avx2", "fma", "f16c"]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        features += ["avx512f", "avx512vl", "avx512bw", "avx512dq"]
    includes = [source / "csrc", sysconfig.get_path("include"), *cpp_extension.include_paths()]
    library = source / "vllm/_C.so"
    subprocess.run(
        [
            *("g++", "-std=c++20", "-O1", "-w", "-fopenmp", "-shared", "-fPIC", unit),
            *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-o", library),
            *(f"-m{feature}" for feature in features),
            *(f"-I{path}" for path in includes),
            *(f"-L{path}" for path in cpp_extension.library_paths()),
            *("-lc10", "-ltorch", "-ltorch_cpu"),
        ],
        check=True,
    )
    # vLLM picks one of these names by the CPU's features.
    for name in ("_C_AVX2.so", "_C_AVX512.so"):
        shutil.copy(library, library.with_name(name))


def register(source, packages):
    """Makes the source importable, as a CPU build: vLLM tells one by its version."""
    (packages / "vllm").unlink(missing_ok=True)
    (packages / "vllm").symlink_to(source / "vllm")
    (packages / "vllm.pth").write_text(f"import os; os.environ.update({VARIABLES})\n")
    backend = packages / "triton_interpreted"
    backend.mkdir(exist_ok=True)
    for name, text in TRITON_BACKEND.items():
        (backend / name).write_text(text)
    info = packages / f"vllm-{VERSION}+cpu.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERSION}+cpu\n")
    (info / "entry_points.txt").write_text(
        f"[triton.backends]\ncpu = {backend.name}\n"
        f"[vllm.general_plugins]\ninterpreter = {backend.name}:mend\n"
    )


def main(home):
    source = home / "source"
    packages = create(home)
    if not source.exists():
        download(home, source)
    if not (source / "vllm/_C_AVX512.so").exists():
        requirements = source / "requirements/common.txt"
        pip(home, "install", "--no-compile", f"--requirement={requirements}", "numba==0.65.0")
        compile_operators(source)
    register(source, packages)
    install_forerun(home)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
