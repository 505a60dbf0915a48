import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from forerun import LLM
from forerun.checkpoints.target import Target
from tests.engine.two_ranks import VOCAB, exact_runs
from tests.models import tiny_model


def test_two_gloo_ranks_agree_with_one_and_with_each_other(tmp_path):
    tiny_model("qwen3", vocab_size=VOCAB).save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "-m", "tests.engine.two_ranks", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert first["kv_heads"] == 1
    assert first["exact"] == json.loads(json.dumps(exact_runs(Target(tmp_path, device="cpu"))))
    assert sum(first["exact"]["tree simple"][1]) > 0
    tokens, accepted = first["recycled"]
    assert tokens == first["exact"]["tree simple"][0] * 2
    assert accepted > 0
    assert first["widths"] == {"simple": 1 + 256, "filtered": 512}
    assert first["nan"] == ["error"] * 3


def test_tensor_parallelism_says_what_it_needs(tmp_path):
    with pytest.raises(ValueError, match="by name"):
        LLM(tiny_model(), tensor_parallel=True)
    with pytest.raises(ValueError, match="torchrun"):
        LLM(tmp_path, tensor_parallel=True)
