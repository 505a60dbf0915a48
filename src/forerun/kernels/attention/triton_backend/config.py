"""What the attention kernel is compiled for, and how far a launch is split.

Any values give the right result. These follow the compiler's reports of registers and memory.
"""

from typing import NamedTuple

MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512
MAX_SPLITS = 64
RESIDENT_WARPS = 8  # what a multiprocessor can hold at 255 registers a thread
# Splits longer than this many cells are cut further, until they fill the GPU WAVES times.
LONG_SPLIT, WAVES = 1024, 2
# A request with more queries than this for each KV head takes the tall tiles of a prompt.
PROMPT_QUERIES = 256
_SMALLEST_DOT = 16


class Config(NamedTuple):
    """The compile-time constants of one variant.

    Attributes:
        key_main, key_tail: Powers of two that together cover a key, so 192 isn't padded to 256.
        value_width: The power of two that covers a value.
        shares_keys: Whether the values are the main part of the keys, and need no load.
        tile: Queries per program.
        block: Cells per step of its loop.
    """

    key_main: int
    key_tail: int
    value_width: int
    shares_keys: bool
    tile: int
    block: int
    warps: int
    stages: int

    @property
    def min_split(self) -> int:
        """The fewest cells that are worth the partial result that a split writes."""
        return max(64, 2 * self.tile)

    def shared_bytes(self, itemsize: int) -> int:
        """A bound on the shared memory: the queries, their weights, and the blocks in flight."""
        key_width = self.key_main + self.key_tail
        cell_width = key_width + (0 if self.shares_keys else self.value_width)
        blocks = (self.stages + 1) // 2 * self.block * cell_width
        return itemsize * (self.tile * (key_width + self.block) + blocks) + 4096


def configure(
    key_size: int, value_size: int, is_latent: bool, itemsize: int, queries: int, shared_bytes: int
) -> Config:
    """`queries`, the most of one request for each KV head, picks among three heights of tile."""
    key_main = max(_SMALLEST_DOT, 1 << (key_size.bit_length() - 1))
    key_tail = _width(key_size - key_main) if key_size > key_main else 0
    value_width = _width(value_size)
    is_wide = key_main + key_tail + value_width > 256
    # Wider heads take shorter blocks, or registers would spill. The pipeline's stages are shared
    # between page numbers and the KV that they lead to, so it takes five to fetch two blocks ahead.
    if itemsize == 4:
        # True float32 products don't run on tensor cores, and hold their operands in registers.
        tile, block, warps, stages = 16, 16 if is_wide else 32, 8, 2
    elif max(key_main, value_width) > 256:
        tile, block, warps, stages = 16, 32, 8, 5
    elif queries <= 16:
        tile, block, warps, stages = 16, 32 if is_wide else 64, 4, 5
    elif queries <= PROMPT_QUERIES:
        tile, block, warps, stages = 64, 32 if is_wide or value_width > 64 else 64, 4, 5
        if value_width > 128:
            warps = 8
    else:
        tile, block, warps, stages = 128, 16 if value_width > 128 else 64, 8, 5
    shares_keys = is_latent and value_width == key_main
    config = Config(key_main, key_tail, value_width, shares_keys, tile, block, warps, stages)
    while config.shared_bytes(itemsize) > shared_bytes:
        if config.block > _SMALLEST_DOT:
            config = config._replace(block=config.block // 2)
        elif config.tile > _SMALLEST_DOT:
            config = config._replace(tile=config.tile // 2)
        elif config.stages > 2:
            config = config._replace(stages=2)
        else:
            raise ValueError(
                f"attention over keys of {key_size} and values of {value_size}, of {itemsize} "
                f"bytes each, doesn't fit this GPU's {shared_bytes:,} bytes of shared memory"
            )
    return config


def _width(size: int) -> int:
    return max(_SMALLEST_DOT, 1 << (size - 1).bit_length())
