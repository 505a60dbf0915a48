"""Launchers of the layer kernels. They are for inference, and keep no gradient."""

from typing import NamedTuple

from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.layer import torch_backend


class HeadNorms(NamedTuple):
    """An RMS norm over each head: its weights [D] for queries and for keys."""

    queries: Tensor
    keys: Tensor
    eps: float


def rms_norm(rows: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
    """Normalises `rows` [T, H], after adding `residual` [T, H] to them in place."""
    check_tensor("rows", rows, (rows.shape[0], *weight.shape))
    check_tensor("residual", residual, rows.shape)
    return backend.choose(torch_backend, rows).rms_norm(rows, weight, eps, residual)


def rotate_heads(
    heads: Tensor, num_queries: int, cos: Tensor, sin: Tensor, norms: HeadNorms | None = None
) -> Tensor:
    """Applies `norms`, and then the rotary embedding that pairs each element i with i + D / 2.

    Args:
        heads: [T, heads, D], `num_queries` heads of queries and then those of keys.
        cos, sin: [T, D], each with two equal halves.

    Returns:
        [T, heads, D].
    """
    num_rows, _, size = heads.shape
    if size % 2:
        raise ValueError(f"can't rotate heads of the odd size {size}")
    check_tensor("cos", cos, (num_rows, size))
    check_tensor("sin", sin, cos.shape)
    return backend.choose(torch_backend, heads).rotate_heads(heads, num_queries, cos, sin, norms)


def gated_silu(rows: Tensor) -> Tensor:
    """[T, H]: the SiLU of the first half of `rows` [T, 2 * H], times the second half."""
    if rows.ndim != 2 or rows.shape[1] % 2:
        raise ValueError(f"rows must have shape [any, even], got {list(rows.shape)}")
    return backend.choose(torch_backend, rows).gated_silu(rows)
