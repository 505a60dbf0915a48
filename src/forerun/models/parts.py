"""What drafters borrow from a transformers model."""

import copy
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from forerun.drafters import TargetParts
from forerun.models.causal_lm import CausalLM
from forerun.models.layers import make_layer
from forerun.models.packing import linear_of
from forerun.models.vocabulary import HeadRows


class TransformersParts(TargetParts):
    """The target's own modules, with heads that are packed and follow `update_weights`."""

    def __init__(self, target: CausalLM) -> None:
        super().__init__(target.config, target.embedding, target.head, partial(make_layer, target))
        self._target = target

    @property
    def max_positions(self) -> int:
        return self._target.max_positions

    def copy_norm(self, name: str) -> nn.Module:
        return copy.deepcopy(self._target.decoder.get_submodule(name))

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        return linear_of(weight, bias)

    def head_rows(self, token_ids: Tensor) -> Callable[[Tensor], Tensor]:
        return HeadRows(self.head, token_ids)
