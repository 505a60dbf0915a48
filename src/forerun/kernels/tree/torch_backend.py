"""The tree kernels in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
BLOCK = 64


def top_tokens(logits: Tensor, temperatures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values = logits.to(torch.float32, copy=True).nan_to_num_(LOWEST, LOWEST, LOWEST)
    tokens = best_nodes(values, count)
    best = values.gather(1, tokens)
    probabilities = values.sub_(best[:, :1]).div_(temperatures[:, None]).softmax(-1)
    return tokens, probabilities.gather(1, tokens) * (best > LOWEST)


def score_children(
    columns: Tensor,
    probabilities: Tensor,
    parent_scores: Tensor,
    target_ids: Tensor | None,
    ngram_candidates: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    tokens = columns if target_ids is None else target_ids[columns]
    if ngram_candidates is not None:
        candidate, weight = (each[:, None] for each in ngram_candidates)
        is_candidate = tokens == candidate
        probabilities = (probabilities * (1 - weight)).addcmul_(weight, is_candidate).clamp_(max=1)
        gives_way = (weight > probabilities) & ~is_candidate.any(1, keepdim=True)
        gives_way[:, :-1] = False
        tokens = candidate.where(gives_way, tokens)
        probabilities = weight.where(gives_way, probabilities)
    return tokens, probabilities * parent_scores[:, None]


def best_nodes(scores: Tensor, count: int) -> Tensor:
    batch, size = scores.shape
    if size < BLOCK * max(32, 2 * count):
        return _top_indices(scores, count)
    # Each winner lies in one of the `count` blocks with the best maxima, and maxima are cheap.
    if size % BLOCK:
        scores = F.pad(scores, (0, -size % BLOCK), value=-torch.inf)
    blocks = _top_indices(scores.unflatten(1, (-1, BLOCK)).amax(-1), count).sort().values
    within = torch.arange(BLOCK, device=scores.device)
    finalists = within.add(blocks[..., None], alpha=BLOCK).view(batch, count * BLOCK)
    return finalists.gather(1, _top_indices(scores.gather(1, finalists), count))


def tree_ancestors(parents: Tensor, max_depth: int) -> Tensor:
    batch, size = parents.shape
    nodes = torch.arange(size, device=parents.device)
    jumps = torch.where(parents < 0, nodes, parents)
    ancestors = (nodes[:, None] == nodes).repeat(batch, 1, 1)
    # Each round doubles the number of generations that are covered.
    for _ in range(max_depth.bit_length()):
        ancestors = ancestors | ancestors.gather(1, jumps[..., None].expand(-1, -1, size))
        jumps = jumps.gather(1, jumps)
    return ancestors


def _top_indices(scores: Tensor, count: int) -> Tensor:
    if count == 1:
        return scores.argmax(-1, keepdim=True)
    # topk leaves the order of ties open, so order by integers that spell (score, -index).
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
    indices = torch.arange(0, -scores.shape[1], -1, device=scores.device)
    return indices.add(ordered, alpha=1 << 32).topk(count).indices
