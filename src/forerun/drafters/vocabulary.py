"""How a drafter reads and writes tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from forerun.kernels.verify import DraftVocab


@dataclass(frozen=True)
class Vocabulary:
    """An embedding and an output head, which are usually the target's own.

    Attributes:
        embed: Target token ids [...] to [..., hidden size].
        head: [..., hidden size] to logits [..., draft vocabulary].
        subset: The target id of each of those columns, if they aren't simply 0, 1, 2, ...
    """

    embed: Callable[[Tensor], Tensor]
    head: Callable[[Tensor], Tensor]
    subset: DraftVocab | None = None

    def scaled(self, scale: float) -> "Vocabulary":
        """With logits that are multiplied by `scale`."""
        return self if scale == 1 else replace(self, head=lambda hidden: self.head(hidden) * scale)

    def capped(self, cap: float | None) -> "Vocabulary":
        """With logits that are squashed to lie within `cap` of zero, unless that is None or 0."""
        if not cap:
            return self
        return replace(self, head=lambda hidden: (self.head(hidden) / cap).tanh() * cap)
