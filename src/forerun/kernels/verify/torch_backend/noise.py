"""The noise that `forerun.kernels.verify.noise` defines."""

import math

import torch
from torch import Tensor

from forerun.kernels.verify.noise import (
    BLOCK,
    GAMMA,
    LARGEST_UNIFORM,
    MULTIPLIERS,
    SHIFTS,
    as_int64,
)

_GAMMA = as_int64(GAMMA)
_MULTIPLIERS = tuple(map(as_int64, MULTIPLIERS))


def uniforms(key: Tensor, positions: Tensor, stream: int, count: int) -> Tensor:
    """The first `count` uniforms for `key` [B, 1] at `positions` [B, P]: [B, P, count]."""
    counters = positions.long() + (stream << 32) if stream else positions.long()
    state = _mix(torch.add(key, counters, alpha=_GAMMA))
    indices = torch.arange(1, count + 1, device=key.device)
    bits = _mix(torch.add(state[..., None], indices, alpha=_GAMMA))
    odd = _shift_right(bits, 1).bitwise_or_(1)
    return odd.float().mul_(2.0**-63).clamp_(max=LARGEST_UNIFORM)


def clocks(key: Tensor, positions: Tensor, stream: int, vocab_size: int) -> Tensor:
    """The lanes' exponential clocks and then the blocks': [B, P, BLOCK + blocks]."""
    count = BLOCK + math.ceil(vocab_size / BLOCK)
    return uniforms(key, positions, stream, count).neg_().log1p_().neg_()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    # PyTorch has no logical shift.
    return (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in zip(SHIFTS, _MULTIPLIERS, strict=False):
        bits.bitwise_xor_(_shift_right(bits, shift)).mul_(multiplier)
    return bits.bitwise_xor_(_shift_right(bits, SHIFTS[-1]))
