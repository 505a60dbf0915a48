"""Round sizes, for wherever each new size costs a compilation or a capture."""


def round_up(count: int, bits: int = 2) -> int:
    """Up to that many significant bits. Two give 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max(count.bit_length() - bits, 0)
    return -(-count // step) * step


def round_sizes(most: int) -> list[int]:
    """What `round_up` gives for the counts from 1 to `most`, in order."""
    return sorted(set(map(round_up, range(1, most + 1))))
