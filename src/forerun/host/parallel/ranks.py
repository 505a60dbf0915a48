"""Keeping tensor-parallel ranks in step, whatever their rounding and their timings."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


class Ranks:
    """A process group whose members run every step together, and follow its first rank."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def broadcast(self, value: Value) -> Value:
        """The first rank's `value`. The host waits for it."""
        box = [value]
        dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def agree(self, *tensors: Tensor) -> list[Tensor]:
        """The first rank's `tensors`, sent in one message, with no read-back."""
        # float64 holds every id, flag and float32 exactly.
        message = torch.cat([tensor.flatten().double() for tensor in tensors])
        if len(message):
            dist.broadcast(message, group=self._group, group_src=0)
        parts = message.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]

    def gather(self, tensor: Tensor) -> Tensor:
        """[ranks, *tensor.shape], every rank's `tensor`."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(gathered), tensor.contiguous(), group=self._group)
        return gathered
