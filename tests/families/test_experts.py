import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forerun import LLM, SamplingParams
from forerun.checkpoints.target import Target
from forerun.models import experts
from tests.models import random_prompts, tiny_model, transformers_greedy


class GroupedProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "grouped_mm" in str(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("capability", "dtype", "waits"),
    [
        ((9, 0), torch.bfloat16, False),
        ((10, 0), torch.bfloat16, False),
        ((9, 0), torch.float16, True),
        ((8, 0), torch.bfloat16, True),
        ((12, 0), torch.bfloat16, True),
    ],
)
def test_where_the_grouped_product_waits(capability, dtype, waits, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert experts.grouped_mm_waits(torch.device("cuda"), dtype) == waits


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("rows", [1, 12, 16, 17])
def test_few_rows_are_grouped_unless_that_would_wait(rows, waits, monkeypatch):
    monkeypatch.setattr(experts, "grouped_mm_waits", lambda device, dtype: waits)
    model = tiny_model("mixtral", torch.float32, num_local_experts=4)
    target, (prompt,) = Target(model), random_prompts([rows])
    assert target.model.get_experts_implementation()[""] != "auto"
    llm = LLM(target)
    with GroupedProducts() as grouped:
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))
    assert bool(grouped.count) == (not waits or rows > 16)
    assert result.token_ids == transformers_greedy(model, prompt, 1)
