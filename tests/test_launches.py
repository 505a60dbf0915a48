"""How many kernels a GPU's decode step launches outside the target's and the drafter's passes."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forerun import LLM, DSparkDecodingConfig, MTPDecodingConfig, NGramDecodingConfig
from forerun.checkpoints.target import Target
from forerun.host import Phase, Work
from forerun.kernels import backend
from tests.models import FIXED, dspark_drafter, mtp_drafter, tiny_model

triton = pytest.importorskip("triton")

MOST_LAUNCHES = {
    "plain": (None, 12),
    "n-gram": (NGramDecodingConfig(**FIXED), 25),
    "n-gram tree": (NGramDecodingConfig(use_dynamic_tree=True, **FIXED), 25),
    "Eagle": (MTPDecodingConfig(max_draft_len=3, **FIXED), 32),
    "MTP tree": (MTPDecodingConfig(use_dynamic_tree=True, **FIXED), 70),
    "DSpark": (DSparkDecodingConfig(**FIXED), 60),
    "DSpark tree": (DSparkDecodingConfig(use_dynamic_tree=True, **FIXED), 75),
}


class Launches(TorchDispatchMode):
    """Counts what would launch. New tensors are zeros, as no Triton kernel runs to fill them."""

    count, is_in_a_pass = 0, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if "empty" in name:
            return result.zero_()
        is_free = operator.is_view or name in ("_unsafe_view", "scalar_tensor")
        if not is_free and any(torch.is_tensor(one) and one.numel() for one in tree_leaves(result)):
            self.launch(2 if name == "constant_pad_nd" else 1)
        return result

    def launch(self, kernels=1):
        self.count += 0 if self.is_in_a_pass else kernels

    @contextmanager
    def a_pass(self):
        self.is_in_a_pass = True
        yield
        self.is_in_a_pass = False


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_step_launches_little_outside_its_passes(name, monkeypatch, no_grad):
    (config, most), drafter = MOST_LAUNCHES[name], None
    target = Target(tiny_model(dtype=torch.float32, head_dim=16), device="cpu")
    if isinstance(config, MTPDecodingConfig):
        drafter = mtp_drafter(target)
    elif isinstance(config, DSparkDecodingConfig):
        drafter = dspark_drafter(target, block_size=7)
    llm, launches = LLM(target, config, draft_model=drafter, max_batch_size=1), Launches()
    needs = llm.core.speculator.needs
    work = [Work(0, Phase.DECODE, 9, 1 + needs.max_drafts)]
    shape = llm.core.speculator.shape(work, needs.max_depth)
    llm.core.runner.execute(shape)  # makes the worker's buffers

    for owner, method in [
        (Target, "__call__"),
        (type(drafter), "forward"),
        (type(drafter), "store_context"),
    ]:
        if hasattr(owner, method):
            monkeypatch.setattr(owner, method, launches.a_pass()(getattr(owner, method)))
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(
        triton.KernelInterface, "__getitem__", lambda *_: lambda *args, **kwargs: launches.launch()
    )
    # Inference mode would hide the operations that others are made of.
    llm.core.runner.use_graphs(capture=None)
    with launches:
        llm.core.runner.forward(shape, torch.tensor(shape.work))
    print(f"{name}: {launches.count} launches")
    assert 4 <= launches.count <= most
