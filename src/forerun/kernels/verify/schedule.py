"""How the Triton back end divides a call among programs, and lays out its scratch memory.

No choice here changes a token, but for float32 rounding. The constants are sized for an H100.
"""

import functools
from typing import NamedTuple

from forerun.kernels.verify.noise import BLOCK

ARRIVAL_COUNTERS = 4096
MAX_SPLITS = 24
FACTS = 8
"""Floats that a node keeps for itself, followed by one partial sum for each split."""

TILE_BLOCKS = 32
GATHER_BLOCKS = 16
MAX_TILES_PER_PROGRAM = 8
RESIDENT_PROGRAMS = 384
SERIAL_ROWS_PER_LEVEL = 128
"""From here on, reading every row takes longer than one program's walk down a path."""
TYPICAL_LEVELS = 9
PIVOTS = 4
"""The bins of the cut-off search's histogram. More make fewer sweeps, each of more work."""
# Per thread, so that three programs fit on a multiprocessor, or two.
LEAN_REGISTERS, AMPLE_REGISTERS = 80, 128


class Config(NamedTuple):
    """What a kernel is compiled for. A node's scratch is `unit` floats: facts, then the rest."""

    sampling: bool
    truncates: bool
    tree: bool
    dense: bool
    """Each node has a row of draft logits too."""
    blocks: int
    padded_blocks: int
    tile: int
    """How many blocks a program streams at once."""
    gather: int
    """How many scattered blocks it reads at once."""
    pivots: int
    capacity: int
    """How many logits the cut-off search can hold in registers."""
    registers: int
    shortlist_at: int
    block_list_at: int
    target_summary_at: int
    draft_summary_at: int
    unit: int


@functools.lru_cache(maxsize=1024)
def configure(
    vocab_size: int,
    sampling: bool,
    truncates: bool,
    tree: bool = False,
    dense: bool = False,
    edited: bool = False,
) -> Config:
    """`edited` says that reading a logit takes more than one load."""
    blocks = _ceil_div(vocab_size, BLOCK)
    shortlist_at = FACTS + MAX_SPLITS
    block_list = blocks if truncates else 0
    summaries = (4 if dense else 2) * blocks
    capacity = 1024 if truncates else 0
    # A twentieth of a 16-bit row is `vocab_size / 40` floats.
    while capacity > 64 and shortlist_at + capacity + block_list + summaries > vocab_size // 40:
        capacity //= 2
    block_list_at = shortlist_at + capacity
    target_summary_at = block_list_at + block_list
    return Config(
        sampling,
        truncates,
        tree,
        dense,
        blocks=blocks,
        padded_blocks=max(32, _power_of_two(blocks)),
        tile=min(TILE_BLOCKS, _power_of_two(blocks)),
        gather=min(GATHER_BLOCKS // (2 if dense or edited else 1), _power_of_two(blocks)),
        pivots=PIVOTS,
        capacity=capacity,
        registers=AMPLE_REGISTERS if truncates or dense or edited else LEAN_REGISTERS,
        shortlist_at=shortlist_at,
        block_list_at=block_list_at,
        target_summary_at=target_summary_at,
        draft_summary_at=target_summary_at + 2 * blocks,
        unit=target_summary_at + summaries,
    )


def walks_serially(batch: int, nodes: int, max_depth: int) -> bool:
    """Whether one program per request should read just the accepted path."""
    return batch * nodes >= SERIAL_ROWS_PER_LEVEL * min(max_depth + 1, TYPICAL_LEVELS)


def count_splits(rows: int, config: Config) -> int:
    """How many programs share each of `rows` rows."""
    if rows > ARRIVAL_COUNTERS:
        return 1
    tiles = _ceil_div(config.blocks, config.tile)
    wanted = max(RESIDENT_PROGRAMS // rows, _ceil_div(tiles, MAX_TILES_PER_PROGRAM))
    return _ceil_div(tiles, _ceil_div(tiles, min(wanted, MAX_SPLITS)))


def skips_rows(programs: int) -> bool:
    """Whether a chain's deeper rows start late enough to learn that they are not needed."""
    return programs > RESIDENT_PROGRAMS


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
