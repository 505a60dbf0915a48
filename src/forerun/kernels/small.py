"""What the small Triton kernels of a step share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def small_kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that compiles once for any sizes and addresses. Constants are in capitals."""
    names = [name for name in inspect.signature(function).parameters if not name.isupper()]
    return triton.jit(function, do_not_specialize=names)


def lanes_for(size: int) -> int:
    """The width of a tile that holds that many values."""
    return max(triton.next_power_of_2(size), 16)
