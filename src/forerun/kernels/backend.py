"""The one place that chooses between a kernel's two implementations."""

from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Whether a launcher that is given `tensor` runs its Triton side."""
    return tensor.is_cuda
