"""The layer kernels in PyTorch. At a few rows, their cost is their number of calls."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(rows: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    if residual is not None:
        rows.add_(residual)
    return torch.rms_norm(rows, weight.shape, weight, eps)


def rotate_heads(
    heads: Tensor,
    num_queries: int,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
) -> Tensor:
    if norms is not None:
        for_queries, for_keys, eps = norms
        heads = torch.rms_norm(heads, for_keys.shape, None, eps)
        heads[:, :num_queries].mul_(for_queries)
        heads[:, num_queries:].mul_(for_keys)
    first, second = heads.chunk(2, 2)
    return torch.cat([-second, first], 2).mul_(sin.unsqueeze(1)).addcmul_(heads, cos.unsqueeze(1))


def gated_silu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, 1)
    return silu(gate).mul_(up)
