"""The one place that chooses between a kernel's two implementations."""

from importlib import import_module
from types import ModuleType

from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Whether a launcher that is given `tensor` runs its Triton side."""
    return tensor.is_cuda


def choose(torch_backend: ModuleType, tensor: Tensor) -> ModuleType:
    """`torch_backend`, or the `triton_backend` beside it, which is imported only when needed."""
    if not uses_triton(tensor):
        return torch_backend
    return import_module(torch_backend.__name__.removesuffix("torch_backend") + "triton_backend")
