"""How a drafter reads and writes tokens."""

from collections.abc import Callable
from dataclasses import dataclass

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
