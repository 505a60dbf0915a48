"""The constants that define the noise. Changing one changes every seeded output.

With `mix` the SplitMix64 finaliser and all arithmetic modulo 2**64:

    key    = mix(seed + GAMMA)
    state  = mix(key + GAMMA * (position + 2**32 * stream))
    bits   = mix(state + GAMMA * (index + 1))
    u      = min(float32(bits >> 1 | 1) / 2**63, 1 - 2**-24)
    clock  = -log(1 - u)

A draw is two exponential races, which is Gumbel-max without the logarithms. Token `t` is lane
`t % BLOCK` of block `t // BLOCK`. The block with the largest `weight / clock[BLOCK + block]`
wins, then its token with the largest `weight / clock[lane]`. An unlikely token wins on a small
`u`, where float32 is dense, so the far tail keeps its precision.
"""

from enum import IntEnum

BLOCK = 256

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)
LARGEST_UNIFORM = 1 - 2**-24


class Stream(IntEnum):
    """Independent sources of noise at one position."""

    TARGET = 0
    """The target's draws, and the drafter's under `match`."""
    ACCEPT = 1
    """At a step's first position, uniform `j` decides on draft `j`."""
    FORCED = 2
    """At a step's first position, uniform 0 rounds a fractional forced acceptance."""
    DRAFT = 3
    """Stream `DRAFT + j` draws a step's draft `j` under `rejection` and `block`."""


def as_int64(value: int) -> int:
    """The signed integer with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def seed_key(seed: int) -> int:
    """Scrambles a seed, so that neighbouring seeds give unrelated noise."""
    bits = (seed + GAMMA) % 2**64
    for shift, multiplier in zip(SHIFTS, (*MULTIPLIERS, 1), strict=True):
        bits = (bits ^ bits >> shift) * multiplier % 2**64
    return as_int64(bits)
