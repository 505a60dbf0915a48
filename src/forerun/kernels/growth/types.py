"""A tree while it grows. Its candidates are numbered from 1 as they are made, and its root is 0."""

from typing import NamedTuple

from torch import Tensor


class Frontier(NamedTuple):
    """The F nodes of each request that are expanded next.

    Attributes:
        numbers, tokens, scores: [B, F].
        sources: [B, F], each node's parent, as an index into the frontier before.
        suffixes: [B, F, n], the last tokens of each node's text, with -1 before its start.
    """

    numbers: Tensor
    tokens: Tensor
    scores: Tensor
    sources: Tensor
    suffixes: Tensor


class Seedling(NamedTuple):
    """A tree of only its root.

    Attributes:
        lengths: [B], of each request's text.
        temperatures: [B * width] float32, for scoring each node of a full frontier.
    """

    root: Frontier
    lengths: Tensor
    temperatures: Tensor
