"""Every kernel compiles for each generation of GPU, within that one's limits."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import forerun.kernels
from forerun.kernels import devices
from tests.kernels import (
    sm90,
    test_attention,
    test_growth,
    test_layer,
    test_lookup,
    test_ngram,
    test_recurrent,
    test_sparse,
    test_step,
    test_tree,
)
from tests.kernels.verify import test_sm90 as test_verify

REGISTER_FILE, TENSOR_MEMORY_COLUMNS = 65_536, 512
# As many spilled bytes as this cost little beside a kernel's other loads.
FEW_SPILLS = 256


def launch_all_but_attention():
    test_layer.launch_layer(1, 4096, 32, 8, 128, 12_288)
    test_tree.launch_level(1, 8, 4096, 31)
    test_tree.launch_score_children(4)
    test_ngram.launch_lookup(1, 4096, 4, 8)
    test_recurrent.published_layer(delta_rule=True, tree=True)
    test_sparse.launch_all()
    test_step.launch_step(3, 5, 1)
    test_growth.launch_growth(3, 3)
    test_lookup.launch_step(6, 1, 4096, 15, 10)
    test_verify.launch_verify(1, 3, test_verify.GREEDY)
    test_verify.launch_verify(256, 7, test_verify.TRUNCATED, "rejection")
    test_verify.launch_verify(8, 7, test_verify.TRUNCATED, "block")
    test_verify.launch_every_option(2)
    test_verify.launch_sampler(test_verify.TRUNCATED, mapped=True)


def launch_attention(model):
    heads, kv_heads = test_attention.MODELS[model][:2]
    for rows in (1, 64 * kv_heads // heads, 512):
        test_attention.launch_pass(model, 1, rows, 1024, 16)
    test_attention.launch_pass(model, 1, 1, 1024, 16, torch.float32)


def check_limits(arch, case, *arguments):
    launches = sm90.compile_launches(case, *arguments, arch=arch)
    for launch in launches:
        threads = int(re.search(r"\.reqntid (\d+)", launch.ptx)[1])
        assert f".target sm_{arch}" in launch.ptx
        assert launch.shared_bytes <= sm90.LIMITS[arch].shared_bytes, launch
        assert launch.registers * threads <= REGISTER_FILE, launch
        assert launch.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, launch
        assert launch.spilled_bytes <= FEW_SPILLS, launch
    return {launch.name for launch in launches}


@pytest.mark.architectures
@pytest.mark.parametrize("model", test_attention.MODELS)
@pytest.mark.parametrize("arch", sm90.LIMITS)
def test_attention_fits(arch, model):
    assert "paged_attention_kernel" in check_limits(arch, launch_attention, model)


@pytest.mark.architectures
@pytest.mark.parametrize("arch", sm90.LIMITS)
def test_every_kernel_fits(arch):
    sources = Path(forerun.kernels.__file__).parent.rglob("*.py")
    defined = re.findall(r"^def (\w+_kernel)\(", "".join(map(Path.read_text, sources)), re.M)
    compiled = check_limits(arch, launch_all_but_attention)
    compiled |= check_limits(arch, test_attention.launch_pass, "qwen3-8b", 1, 1, 1024, 16)
    assert compiled == set(defined) - {"small_kernel"}  # a decorator


def test_a_prompt_of_an_8b_model_fits_an_l4():
    assert check_limits(89, test_attention.launch_pass, "qwen3-8b", 1, 512, 512)


def test_a_gpu_gives_its_own_limits_and_an_old_one_is_refused(monkeypatch):
    properties = SimpleNamespace(shared_memory_per_block_optin=65_536, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 5))
    assert devices.limits(torch.device("cuda:0")) == (65_536, 40)
    devices.check_device(torch.device("cuda:1"))
    with pytest.raises(ValueError, match=r"Tesla T4 has compute capability 7\.5"):
        devices.check_device(torch.device("cuda:0"))
