"""What the Triton kernels need of a GPU, and what they are sized by."""

from typing import NamedTuple

import torch

# Triton supports nothing older, and bfloat16 products begin here.
MIN_CAPABILITY = (8, 0)


class DeviceLimits(NamedTuple):
    """The bytes of shared memory that one program may take, and the number of multiprocessors."""

    shared_bytes: int
    multiprocessors: int


H100 = DeviceLimits(232_448, 132)


def limits(device: torch.device) -> DeviceLimits:
    """Triton's interpreter, which runs on CPU tensors, is given an H100's."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    # Only NVIDIA's GPUs have a second, larger limit.
    optin = getattr(properties, "shared_memory_per_block_optin", None)
    shared_bytes = optin or properties.shared_memory_per_block
    return DeviceLimits(shared_bytes, properties.multi_processor_count)


def check_device(device: torch.device) -> None:
    """Refuses a GPU for which the kernels don't compile."""
    if (
        device.type == "cuda"
        and (found := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY
    ):
        raise ValueError(
            f"{torch.cuda.get_device_name(device)} has compute capability {found[0]}.{found[1]}, "
            'but the kernels need 8.0 or later (A100, RTX 30). Use a newer GPU, or device="cpu"'
        )
