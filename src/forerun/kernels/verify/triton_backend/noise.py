"""The noise that `forerun.kernels.verify.noise` defines."""

import triton
import triton.language as tl

from forerun.kernels.verify import noise

BLOCK = tl.constexpr(noise.BLOCK)
TARGET = tl.constexpr(noise.Stream.TARGET.value)
ACCEPT = tl.constexpr(noise.Stream.ACCEPT.value)
FORCED = tl.constexpr(noise.Stream.FORCED.value)

_GAMMA = tl.constexpr(noise.GAMMA)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, noise.MULTIPLIERS)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 30) * _FIRST_MULTIPLIER
    bits = (bits ^ bits >> 27) * _SECOND_MULTIPLIER
    return bits ^ bits >> 31


@triton.jit
def stream_state(key: tl.tensor, position: tl.tensor, stream: tl.tensor) -> tl.tensor:
    counter = position + (tl.cast(stream, tl.int64) << 32)
    return _mix(key.to(tl.uint64) + counter.to(tl.uint64) * _GAMMA)


@triton.jit
def uniform(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = _mix(state + tl.cast(index + 1, tl.uint64) * _GAMMA)
    return tl.minimum((bits >> 1 | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def clock(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    # Kahan's log1p: the quotient puts back what `1 - u` rounds away.
    u = uniform(state, index)
    rest = 1 - u
    return tl.where(rest == 1, u, -tl.log(rest) * (u / tl.maximum(1 - rest, 2.0**-24)))
