"""The top-k and top-p cut-offs, by radix selection: exact, and linear in the vocabulary."""

import torch
from torch import Tensor

_SIGNED = {2: torch.int16, 4: torch.int32}


def ranks(logits: Tensor) -> tuple[Tensor, int]:
    """Integers that fall as `logits` [R, V] rise, and tie where they tie; and their bit width."""
    width = 8 * logits.element_size()
    # Adding zero makes -0.0 equal 0.0 in its bits too.
    bits = (logits + 0.0).view(_SIGNED[logits.element_size()])
    largest = 2 ** (width - 1) - 1
    rising = bits.bitwise_xor_((bits >> width - 1).bitwise_and_(largest))
    return rising.long().neg_().add_(largest), width


def last_rank_kept(rank: Tensor, width: int, amounts: Tensor, goal: Tensor) -> Tensor:
    """The first rank at which the running sum of `amounts` reaches `goal`.

    Args:
        rank: [R, V] int64, of `width` bits.
        amounts: [R, V] float64: ones for top-k, weights for top-p.
        goal: [R, 1] float64, above zero. A row that never reaches it keeps all of its amount.

    Returns:
        [R, 1] int64.
    """
    digit_bits = 16 if rank.shape[1] > 2**14 else 8 if rank.shape[1] > 2**5 else 4
    prefix = torch.zeros_like(rank[:, :1])
    for shift in range(width - digit_bits, -1, -digit_bits):
        digits = rank >> shift if shift else rank
        if shift + digit_bits < width:
            # Ranks outside the prefix land in a bin at either end, which is then dropped.
            digits = (digits - (prefix - 1)).clamp_(0, 2**digit_bits + 1)
            bins = amounts.new_zeros(len(rank), 2**digit_bits + 2)
            sums = bins.scatter_add_(1, digits, amounts)[:, :-1].cumsum(1)[:, 1:]
        else:
            bins = amounts.new_zeros(len(rank), 2**digit_bits)
            sums = bins.scatter_add_(1, digits, amounts).cumsum_(1)
        digit = torch.searchsorted(sums.contiguous(), torch.minimum(goal, sums[:, -1:]))
        prefix = prefix + digit << (digit_bits if shift else 0)
    return prefix
