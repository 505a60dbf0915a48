"""What a host implements, and what a worker asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from forerun.kernels.layout import RowLayout

FeatureLayer = int | Literal["final"]
"""The residual stream after a zero-based layer (-1: the embedding), or after the final norm."""


class AttentionMetadata(Protocol):
    """The host's own attention state for one step.

    Attributes:
        layout: The rows of the pass that runs next. The host sets the target's. A worker assigns
            another before each of its draft passes, and the host's layers follow it.
    """

    layout: RowLayout

    @property
    def spec_dec_fields(self) -> Sequence[str]:
        """The attributes that drafting may change, `layout` among them. They are put back."""

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        """Leaves the target's cache as if each request had only its accepted rows in the pass.

        It is called once, after drafting. If it raises, repeating the step must still be right.

        Args:
            layout: The layout of the target's pass. With no `tree`, the rows are in place already.
            path: [B, P], each request's accepted rows, counted from its first and padded with -1.
                A prefilling request keeps all its rows, and has no entry but 0.
        """


class DecoderLayer(Protocol):
    """One of the host's transformer layers, wrapped for a drafter.

    It may also have a method `store`, of the same arguments, that only fills the cache.
    """

    def __call__(self, hidden: Tensor, positions: Tensor, attn_metadata: Any, cache: int) -> Tensor:
        """Runs the layer, residuals included, over the rows of `attn_metadata.layout`.

        Args:
            hidden: [T, hidden size], as is the result.
            positions: [T].
            cache: Which of the drafter's KV caches to use; below `WorkerNeeds.draft_caches`.
        """


class BlockLayer(DecoderLayer, Protocol):
    """A layer for drafting a block at once. Its rows may attend to the later rows of the pass."""

    def store_context(
        self, context: Tensor, positions: Tensor, attn_metadata: Any, cache: int
    ) -> None:
        """Stores keys and values of `context` [T, hidden size], which skips the input norm."""


@dataclass(frozen=True)
class WorkerNeeds:
    """What a host sets aside for a worker, once.

    Attributes:
        max_drafts: The most drafts that a request has verified in one step.
        max_depth: The most drafts on one path.
        branches: Whether drafts form trees, and not just chains.
        feature_layers: The target's states that are joined to form `hidden_states`.
        draft_caches: The number of KV caches that the drafter fills. Their cells pair off with
            the target's, so one page table can serve all.
        lookahead_cells: How many cells the drafter may use past a request's last row in the step.
        prefix_lookahead: How many tokens past a position its drafter cells depend on. A prefix
            cache must match those too. None says that the worker has to see every row itself.
        thinking_tokens: The tokens that begin and end a thinking phase, if acceptance follows it.
        takes_prices: Whether, given `Prices`, it drafts only as much as pays.
    """

    max_drafts: int = 0
    max_depth: int = 0
    branches: bool = False
    feature_layers: tuple[FeatureLayer, ...] = ("final",)
    draft_caches: int = 0
    lookahead_cells: int = 0
    prefix_lookahead: int | None = None
    thinking_tokens: tuple[int, int] | None = None
    takes_prices: bool = False
