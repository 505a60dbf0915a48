"""The layer kernels in PyTorch. At a few rows, their cost is their number of calls."""

import torch
from torch import Tensor
from torch.nn.functional import silu

_SIGNS = torch.tensor([[1], [-1]], dtype=torch.bfloat16, device="cpu")


def rms_norm(rows: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    if residual is not None:
        rows.add_(residual)
    if not rows.is_cpu or rows.dtype != torch.bfloat16:
        return torch.rms_norm(rows, weight.shape, weight, eps)
    # A CPU has a kernel only for LayerNorm, which is the same for a row beside its negative.
    pairs = rows.unsqueeze(1) * _SIGNS
    return torch.layer_norm(pairs, pairs.shape[1:], None, None, eps).select(1, 0) * weight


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
