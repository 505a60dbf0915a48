"""Block-scaled FP8, the one quantisation that is read. It is widened as it loads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Block = tuple[int, int]
SCALE_SUFFIX = "_scale_inv"


def fp8_block(config: Mapping[str, Any], source: str) -> Block | None:
    """The block of weights that share a scale, or None if the checkpoint isn't quantised.

    Args:
        config: The checkpoint's `config.json`.
    """
    text_config = config.get("text_config") or {}
    options = config.get("quantization_config") or text_config.get("quantization_config")
    if not options:
        return None
    method = options.get("quant_method") or options.get("quant_algo") or "an unnamed method"
    if method == "fp8":
        if options.get("weight_block_size"):
            rows, columns = options["weight_block_size"]
            return rows, columns
        method = "fp8 without block scales"
    raise ValueError(
        f"{source} is quantised with {method}, which isn't supported: use the unquantised "
        "checkpoint, or one in block-scaled FP8"
    )


def dequantise(
    tensors: Mapping[str, Tensor], block: Block | None, dtype: torch.dtype, source: str
) -> dict[str, Tensor]:
    """`tensors`, with each FP8 weight and its scales replaced by one tensor of `dtype`."""
    widened = dict(tensors)
    for name, weight in list(widened.items()):
        if weight.dtype.itemsize > 1 or name.endswith(SCALE_SUFFIX):
            continue
        if block is None or weight.dtype != torch.float8_e4m3fn or weight.ndim < 2:
            raise ValueError(
                f"can't load {source}: {name} is {weight.dtype} of shape {list(weight.shape)}, "
                "but the only quantisation that is read is a matrix in block-scaled FP8, with "
                "its block size in config.json"
            )
        scales = widened.pop(name + SCALE_SUFFIX, None)
        if scales is None:
            raise ValueError(f"can't load {source}: {name}{SCALE_SUFFIX} is missing")
        # The blocks at the far edges may be cut short.
        *stacked, rows, columns = weight.shape
        grid = [*stacked, -(-rows // block[0]), -(-columns // block[1])]
        if list(scales.shape) != grid or not scales.is_floating_point():
            raise ValueError(
                f"can't load {source}: {name} has shape {list(weight.shape)}, so {name}"
                f"{SCALE_SUFFIX} must be {grid} floats, not {list(scales.shape)} of {scales.dtype}"
            )
        scales = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        widened[name] = (weight.float() * scales[..., :rows, :columns]).to(dtype)
    return widened
