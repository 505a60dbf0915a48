"""Random calls under NVIDIA's compute-sanitizer. As a script, this file is what it watches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from forerun.kernels.verify import schedule
from tests.kernels.verify.test_properties import Call, check, check_first_drafts


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sanitizer_finds_nothing(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    command += ["--kernel-name", "regex=^(verify_|block_|logprobs_|sample_drafts_)"]
    # PyTorch's pooled memory would hide an access past the end of a tensor.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command += [sys.executable, "-m", "tests.kernels.verify.test_sanitizer"]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


def make_calls(device):
    for seed, method in enumerate(["match", "rejection", "block"] * 4):
        with (
            mock.patch.object(schedule, "TILE_BLOCKS", 2),
            mock.patch.object(schedule, "walks_serially", return_value=seed % 2 == 0),
            mock.patch.object(schedule, "skips_rows", return_value=True),
        ):
            call = Call(seed, method, 4)
            arguments = check(call, device)
            if method != "match" and call.width:
                check_first_drafts(call, arguments)


if __name__ == "__main__":
    make_calls(torch.device("cuda"))
