"""Fetches the peers' kernels into `.peers/`, unmodified, and makes them importable.

Their wheels are hundreds of megabytes, and importing one starts a whole engine. So we keep the
few files that verify, leave out the packages' heavy `__init__.py` files, and stand in for the
handful of platform modules that the rest import.
"""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2] / ".peers"
ARCHIVES = ROOT / "archives"

KEPT_FILES = {
    "vllm==0.33.0": (
        r"vllm/(envs|utils/math_utils|model_executor/warmup/jit_warmup\w*|v1/spec_decode/fly"
        r"|v1/sample/ops/topk_topp_triton|v1/watermarking/prfs/[a-z]\w*"
        r"|v1/worker/gpu/(sample/(gumbel|watermark)|spec_decode/rejection_sampler_utils))\.py"
    ),
    "sglang==0.5.23": (
        r"sglang/(srt/environ\.py|kernels/(kernel_api_logging\.py"
        r"|ops/speculative/(dspark/)?[a-z]\w*\.py|jit/(utils|include|csrc/speculative)/.+))"
    ),
    "flashinfer-python==0.7.2.post1": (
        r"flashinfer/((?!__init__)\w+\.py|(jit|trace)/.+\.py|data/(cccl|include|spdlog)/.+"
        r"|data/csrc/(cake_sampling/.+|[^/]*(sampling|renorm|topk|tvm_ffi_utils)[^/]*))"
    ),
    "nvidia-curand==10.4.0.35": r"nvidia/cu13/include/.+",
    "apache-tvm-ffi==0.1.16": r".+",
    "msgspec==0.23.0": r".+",
}


def fetch(python_version: str | None = None) -> None:
    """Downloads each wheel with pip, and repacks the files that we run."""
    ARCHIVES.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(ROOT / "unpacked", ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    if python_version:
        pip += ["--python-version", python_version]
    for requirement, pattern in KEPT_FILES.items():
        print(f"Fetching {requirement}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if subprocess.run([*pip, "--dest", folder, requirement]).returncode:
                print(f"Could not fetch {requirement}; the peers that need it will be left out")
                continue
            _repack(next(Path(folder).glob("*.whl")), ARCHIVES / f"{requirement}.zip", pattern)


def _repack(wheel: Path, archive: Path, pattern: str) -> None:
    with (
        zipfile.ZipFile(wheel) as source,
        zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in source.namelist():
            if re.fullmatch(pattern, name) and not name.endswith("/"):
                out.writestr(name, source.read(name))


@functools.cache
def activate() -> None:
    """Puts the fetched files on the import path. Their build caches go under `.peers/` too."""
    if not any(ARCHIVES.glob("*.zip")):
        raise FileNotFoundError("the peers are missing: run `make gpu-prepare`")
    unpacked = ROOT / "unpacked"
    if not unpacked.exists():
        _unpack(unpacked)
    sys.path.insert(0, str(unpacked))
    headers = [str(unpacked / "nvidia/cu13/include"), os.environ.get("CPATH", "")]
    os.environ["CPATH"] = os.pathsep.join(filter(None, headers))
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(ROOT / "build")
    os.environ["SGLANG_JIT_CACHE_DIR"] = str(ROOT / "build/sglang")
    for name, attributes in _stand_ins().items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(attributes, __path__=[])


def _unpack(folder: Path) -> None:
    for archive in ARCHIVES.glob("*.zip"):
        shutil.unpack_archive(archive, folder)
    # SGLang's builder locates these packages by their `__init__.py`, and wants CUTLASS's folders.
    for package in ("flashinfer", "sglang/kernels/jit"):
        (folder / package).mkdir(parents=True, exist_ok=True)
        (folder / package / "__init__.py").touch()
    for include in ("include", "tools/util/include"):
        (folder / "flashinfer/data/cutlass" / include).mkdir(parents=True, exist_ok=True)


def _stand_ins() -> dict[str, dict[str, object]]:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    has_gpu = torch.cuda.is_available()
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count if has_gpu else 132
    cuda_version = tuple(map(int, (torch.version.cuda or "0.0").split(".")))
    others = ("is_cpu", "is_hip", "is_musa", "is_npu", "is_xpu", "is_rocm", "is_out_of_tree")
    tests = dict.fromkeys(others, lambda: False)
    tests |= dict.fromkeys(("is_cuda", "is_cuda_alike"), lambda: True)
    platform = {"current_platform": types.SimpleNamespace(**tests)}
    return {
        "vllm.triton_utils": {
            "triton": triton,
            "tl": tl,
            "tldevice": libdevice,
            "HAS_TRITON": True,
        },
        "vllm.platforms": platform,
        "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
        "vllm.utils.platform_utils": {"num_compute_units": lambda device=0: multiprocessors},
        "sglang.srt.platforms": platform,
        "sglang.srt.platforms.interface": {"reject_out_of_tree_path": lambda *args, **kwargs: None},
        "sglang.srt.utils": tests,
        "sglang.srt.utils.common": {**tests, "get_cuda_version": lambda: cuda_version},
    }
