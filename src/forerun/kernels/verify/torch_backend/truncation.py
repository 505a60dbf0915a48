"""The exact top-k and top-p cut-offs, with no sort of the vocabulary."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

_INTEGERS = {2: (torch.int16, torch.uint16), 4: (torch.int32, torch.uint32)}
_GROUP = 32
_RADIX_LOGITS = 2**19


def best_logits(logits: Tensor, count: int) -> Tensor:
    """The `count` largest of each row of `logits` [R, V] float32, in falling order."""
    if logits.shape[1] < 4 * _GROUP * count:
        return logits.topk(min(count, logits.shape[1])).values
    # They all lie in the `count` groups with the largest maxima, which are quick to find.
    if missing := -logits.shape[1] % _GROUP:
        logits = pad(logits, (0, missing), value=-math.inf)
    groups = logits.view(len(logits), _GROUP, -1)
    best_groups = groups.amax(1, keepdim=True).topk(count, sorted=False).indices
    return groups.gather(2, best_groups.expand(-1, _GROUP, -1)).flatten(1).topk(count).values


def sort_keys(logits: Tensor) -> Tensor:
    """Integers from 0 up that fall as `logits` rise, and tie where they tie."""
    # Adding zero makes -0.0 equal 0.0 in its bits too.
    signed, unsigned = _INTEGERS[logits.element_size()]
    return _flip_positives((logits + 0.0).view(signed)).view(unsigned).long()


def cut_by_mass(logits: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """[R, 1]: the highest logit from which on up a row has `top_p` of its weight."""
    # The 64-bit temporaries would outgrow the cache if they covered every row.
    rows = max(1, _RADIX_LOGITS // logits.shape[1])
    pieces = (tensor.split(rows) for tensor in (logits, weights, top_p.expand(len(logits), 1)))
    return torch.cat([_radix_select(*piece) for piece in zip(*pieces, strict=True)])


def _radix_select(logits: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """Each pass settles one digit of the answer's key."""
    keys, width = sort_keys(logits), 8 * logits.element_size()
    digit_bits = 16 if keys.shape[1] >= 2**13 else 8 if keys.shape[1] > 2**5 else 4
    # A bin that takes unequal weights needs float64, or its large ones would swallow the small.
    masses = (weights if digit_bits == width else weights.double()).nan_to_num(0)
    prefix = torch.zeros_like(keys[:, :1])
    for shift in range(width - digit_bits, -1, -digit_bits):
        digits = keys >> shift if shift else keys
        if shift + digit_bits == width:
            sums = masses.new_zeros(len(keys), 2**digit_bits).scatter_add_(1, digits, masses)
            # The best token weighs 1, and always stays.
            goal = (top_p * sums.cumsum_(1)[:, -1:]).clamp_(min=1)
        else:
            # Keys before the prefix go to a bin in front, and those after it to one behind.
            digits = (digits - (prefix - 1)).clamp_(0, 2**digit_bits + 1)
            sums = masses.new_zeros(len(keys), 2**digit_bits + 2).scatter_add_(1, digits, masses)
            sums = sums.cumsum_(1)[:, 1:-1].contiguous()
        prefix += torch.searchsorted(sums, torch.minimum(goal, sums[:, -1:]))
        prefix <<= digit_bits if shift else 0
    signed, unsigned = _INTEGERS[logits.element_size()]
    return _flip_positives(prefix.to(unsigned).view(signed)).view(logits.dtype).float()


def _flip_positives(bits: Tensor) -> Tensor:
    """Turns a float's bits into an unsigned integer of the opposite order, and back."""
    flips = bits.clamp(-1, 0).bitwise_not_().bitwise_and_(torch.iinfo(bits.dtype).max)
    return bits.bitwise_xor_(flips)
