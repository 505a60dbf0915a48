"""What attention with an indexer or a compressor asks of a host."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from forerun.kernels.attention import AttentionKind
from forerun.kernels.sparse import Selection
from forerun.models.attention import CacheKey


class Indexer(NamedTuple):
    """`best_entries` describes these. Its keys are the last channels of each cell or entry.

    Attributes:
        selects_once: In a drafter, only a step's first pass selects. The rows of later passes see
            what their request's last row saw in it, and so none of the drafts.
    """

    queries: Tensor
    weights: Tensor
    budget: int
    selects_once: bool = False


class Compressor(NamedTuple):
    """Makes an entry whenever `ratio` more tokens have come, from the last `span` of them.

    Attributes:
        inputs: [T, W], what it needs of each row.
        pool: Takes the inputs [G, span, W] and positions [G, span] of G groups, oldest first, and
            gives their entries [G, E]. Inputs at positions below 0 are zeros.
        indexer: Chooses the entries that a row sees. Without one, it sees them all.
    """

    ratio: int
    span: int
    inputs: Tensor
    pool: Callable[[Tensor, Tensor], Tensor]
    indexer: Indexer | None


class SparseAttention(Protocol):
    """What those modules need of `attn_metadata`, beyond `Attention`."""

    def attend_selected(
        self,
        cache: CacheKey,
        queries: Tensor,
        cells: Tensor,
        value_size: int,
        kind: AttentionKind,
        choice: Indexer | Selection,
    ) -> tuple[Tensor, Selection | None]:
        """Stores `cells` [T, D + the indexer's D], and attends `queries` [T, heads, D] to some.

        Returns:
            [T, heads, value_size], and the cells that were chosen, unless they all were.
        """

    def attend_recent(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        kind: AttentionKind,
        compressor: Compressor | None,
    ) -> Tensor:
        """Attends [T, heads, D] to a window of `keys` [T, D], and to the compressor's entries.

        Both are values as well as keys.
        """
