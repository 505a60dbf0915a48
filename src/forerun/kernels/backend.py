"""The one place that chooses between a kernel's two implementations, and selects its GPU."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Whether a launcher that is given `tensor` runs its Triton side."""
    return tensor.is_cuda


def choose(torch_backend: ModuleType, tensor: Tensor) -> Any:
    """`torch_backend`, or the `triton_backend` beside it, which is imported only when needed."""
    if not uses_triton(tensor):
        return torch_backend
    name = torch_backend.__name__.removesuffix("torch_backend") + "triton_backend"
    return _OnDevice(import_module(name), tensor)


class _OnDevice:
    """A back end's functions, run on a tensor's device. Triton launches on the current one."""

    def __init__(self, module: ModuleType, tensor: Tensor) -> None:
        self._module, self._tensor = module, tensor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._guard(getattr(self._module, name))

    def _guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with torch.cuda.device_of(self._tensor):
                result = function(*args, **kwargs)
            # A deferred write comes back as a function, which launches later.
            return self._guard(result) if callable(result) else result

        return guarded
