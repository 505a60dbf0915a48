"""What the attention kernel is compiled for, and how far a launch is split. Sized for an H100."""

from typing import NamedTuple

MAX_SPLITS = 32
MAX_HEAD_SIZE = 256
RESIDENT_WARPS = 132 * 8  # what the multiprocessors can hold at 255 registers a thread
_SMALLEST_DOT = 16


class Config(NamedTuple):
    """The compile-time constants of one variant.

    Attributes:
        key_main, key_tail: Powers of two that together cover a key, so 192 isn't padded to 256.
        value_width: The power of two that covers a value.
        tile: Queries per program.
        block: Cells per step of its loop.
        min_blocks: The shortest split that is worth the partial result that it writes.
    """

    key_main: int
    key_tail: int
    value_width: int
    tile: int
    block: int
    min_blocks: int
    warps: int
    stages: int


def configure(key_size: int, value_size: int, itemsize: int, max_items: int) -> Config:
    """`max_items`, the most queries of a request per KV head, picks among three heights of tile."""
    key_main = max(_SMALLEST_DOT, 1 << (key_size.bit_length() - 1))
    key_tail = _width(key_size - key_main) if key_size > key_main else 0
    value_width = _width(value_size)
    is_wide = key_main + key_tail + value_width > 256
    # Wider heads take shorter blocks, or registers would spill. The pipeline's stages are shared
    # between page numbers and the KV that they lead to, so it takes five to fetch two blocks ahead.
    if itemsize == 4:
        # True float32 products don't run on tensor cores, and hold their operands in registers.
        tile, block, warps, stages = 16, 16 if is_wide else 32, 8, 2
    elif max_items <= 16:
        tile, block, warps, stages = 16, 32 if is_wide else 64, 4, 5
    elif max_items <= 256:
        tile, block, warps, stages = 64, 32 if is_wide or value_width > 64 else 64, 4, 5
        if value_width > 128:
            warps = 8
    else:
        tile, block, warps, stages = 128, 16 if value_width > 128 else 64, 8, 5
    min_blocks = max(64, 2 * tile) // block
    return Config(key_main, key_tail, value_width, tile, block, min_blocks, warps, stages)


def count_splits(programs: int, max_cells: int, config: Config) -> int:
    """Among how many programs each tile's cells are shared. Any answer gives the right result."""
    worthwhile = max_cells // (config.min_blocks * config.block)
    return max(1, min(RESIDENT_WARPS // (programs * config.warps), worthwhile, MAX_SPLITS))


def _width(size: int) -> int:
    return max(_SMALLEST_DOT, 1 << (size - 1).bit_length())
