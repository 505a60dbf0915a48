"""Sending a few numbers to a device that may still be running the last step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """`torch.tensor` on `device`, except that the host doesn't wait for the device."""
    # torch hands pinned memory out again only once the copies from it are done.
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
