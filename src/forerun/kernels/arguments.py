"""What launchers share: checking a tensor, and handing it to a Triton kernel by keyword."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def check_tensor(
    name: str, tensor: Tensor | None, shape: Sequence[int | None], dtype: torch.dtype | None = None
) -> None:
    """Raises if a tensor is given and has another shape or dtype. None stands for any size."""
    if tensor is None:
        return
    if (sizes := tensor.shape) != shape and (
        len(sizes) != len(shape)
        or any(wanted not in (None, size) for size, wanted in zip(sizes, shape, strict=True))
    ):
        described = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{described}], got {list(sizes)}")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")


def strided(**tensors: Tensor | None) -> dict[str, Any]:
    """Each tensor under its name, and its strides under `NAME_strides`; a vector's is one number.

    Triton compiles anew when a tuple's member becomes 1 or a multiple of 16, so a matrix whose
    strides follow the batch must pass them singly, under `do_not_specialize`.
    """
    arguments: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        strides = (0,) if tensor is None else tensor.stride()
        arguments[f"{name}_strides"] = strides[0] if len(strides) == 1 else strides
    return arguments


def unspecialized(*vectors: str) -> tuple[str, ...]:
    """`do_not_specialize` for `strided` vectors, whose alignment and stride follow the batch."""
    return *vectors, *(f"{name}_strides" for name in vectors)
