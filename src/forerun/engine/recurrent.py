"""The states of a hybrid target's recurrent layers: one for each slot, whatever is drafted."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.host import RowLayout
from forerun.kernels.recurrent import RecurrentPass


class LayerStates(NamedTuple):
    """`RecurrentPass` gives the shapes."""

    windows: Tensor
    states: Tensor


def allocate_states(target: Target, num_slots: int) -> dict[int, LayerStates]:
    """For each recurrent layer, the states of `num_slots` slots and of the padding slot."""

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # A request never reads its slot at position 0, so memory that isn't needed isn't touched.
        tensor = torch.empty((num_slots + 1, *shape), dtype=dtype, device=target.device)
        tensor[num_slots] = 0
        return tensor

    return {
        layer: LayerStates(allocate(window, target.dtype), allocate(state, torch.float32))
        for layer, (window, state) in target.state_shapes.items()
    }


class SlotRecurrence:
    """The engine's `Recurrence` for one step."""

    def __init__(self, layers: Mapping[int, LayerStates], layout: RowLayout) -> None:
        self._layers = layers
        self._pass = RecurrentPass(layout)
        self.commit = self._pass.commit

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._pass.convolve(inputs, weight, bias, self._layers[layer].windows)

    def scan(self, layer: int, *inputs: Tensor, delta_rule: bool) -> Tensor:
        queries, keys, values, log_decays, rates = inputs
        states = self._layers[layer].states
        return self._pass.scan(
            queries, keys, values, log_decays, rates, states, delta_rule=delta_rule
        )
