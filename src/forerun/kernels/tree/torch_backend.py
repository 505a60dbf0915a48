"""The tree kernels in PyTorch."""

import torch
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min


def top_tokens(logits: Tensor, temperatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values = logits.float().nan_to_num(nan=LOWEST, posinf=LOWEST, neginf=LOWEST)
    tokens = best_nodes(values, count)
    best = values.gather(1, tokens)
    probabilities = ((values - best[:, :1]) / temperatures[:, None]).softmax(-1)
    return tokens, probabilities.gather(1, tokens) * (best > LOWEST)


def best_nodes(scores: Tensor, count: int) -> Tensor:
    if count == 1:
        return scores.argmax(-1, keepdim=True)
    # topk leaves the order of ties open, so rank by integers that spell (score, -index).
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    indices = torch.arange(scores.shape[1], device=scores.device)
    return ((ordered << 32) - indices).topk(count).indices


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    batch, size = parents.shape
    nodes = torch.arange(size, device=parents.device)
    jumps = torch.where(parents < 0, nodes, parents)
    ancestors = (nodes[:, None] == nodes).expand(batch, size, size)
    # Each round doubles the number of generations that are covered.
    for _ in range(max_depth.bit_length()):
        ancestors = ancestors | ancestors.gather(1, jumps[..., None].expand(-1, -1, size))
        jumps = jumps.gather(1, jumps)
    return ancestors
