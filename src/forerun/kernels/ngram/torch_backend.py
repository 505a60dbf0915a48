"""The n-gram lookup in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ngram_lookup(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor
) -> tuple[Tensor, Tensor]:
    width, size = history.shape[1], suffixes.shape[2]
    # before[b, i, j] is the token that lies i + 1 places before index j.
    before = F.pad(history[slots], (size, 0), value=-1).unfold(1, width, 1)[:, :size].flip(1)
    # A suffix's -1 must not match a history's.
    equal = before[:, None] == suffixes.masked_fill(suffixes < 0, -2).flip(2)[..., None]
    matched = equal.cumprod(2, dtype=torch.uint8).sum(2)
    indices = torch.arange(width, device=history.device)
    best = ((matched * width + indices) * (indices < lengths[:, None, None])).amax(-1)
    matched = best // width
    return matched, best % width * (matched > 0)


def ngram_candidates(
    history: Tensor, slots: Tensor, lengths: Tensor, suffixes: Tensor, line: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    matched, successors = ngram_lookup(history, slots, lengths, suffixes)
    weights = (line[0] * matched.flatten() + line[1]).clamp_(min=0)
    return history[slots[:, None], successors].flatten(), weights
