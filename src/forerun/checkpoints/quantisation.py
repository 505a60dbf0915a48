"""Block-scaled FP8, the one quantisation that is read. It is widened as it loads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Block = tuple[int, int]
SCALE_SUFFIX = "_scale_inv"
# DeepSeek-V4 stores `X.scale` beside `X.weight`, and may have experts in FP4: two values to a byte.
_V4_SCALE = ".scale"
_FP4_BLOCK = (1, 32)
_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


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
    """`tensors`, with each FP8 or FP4 weight and its scales replaced by one tensor of `dtype`."""
    widened = dict(tensors)
    for name, weight in list(widened.items()):
        if weight.dtype.itemsize > 1 or name.endswith((SCALE_SUFFIX, _V4_SCALE)):
            continue
        scale_name, size = name.removesuffix(".weight") + _V4_SCALE, block
        if scale_name in widened and weight.dtype in _FP4_DTYPES:
            weight, size = _unpack_fp4(weight), _FP4_BLOCK
        elif weight.dtype != torch.float8_e4m3fn:
            size = None
        if size is None or weight.ndim < 2:
            raise ValueError(
                f"can't load {source}: {name} is {weight.dtype} of shape {list(weight.shape)}, "
                "but the only quantisation that is read is a matrix in block-scaled FP8, with "
                "its block size in config.json"
            )
        scale_name = scale_name if scale_name in widened else name + SCALE_SUFFIX
        scales = widened.pop(scale_name, None)
        if scales is None:
            raise ValueError(f"can't load {source}: {scale_name} is missing")
        # The blocks at the far edges may be cut short.
        *stacked, rows, columns = weight.shape
        grid = [*stacked, -(-rows // size[0]), -(-columns // size[1])]
        if list(scales.shape) != grid or not scales.is_floating_point():
            raise ValueError(
                f"can't load {source}: {name} has shape {list(weight.shape)}, so {scale_name} "
                f"must be {grid} floats, not {list(scales.shape)} of {scales.dtype}"
            )
        scales = scales.float().repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
        widened[name] = (weight.float() * scales[..., :rows, :columns]).to(dtype)
    return widened


def _unpack_fp4(packed: Tensor) -> Tensor:
    """[..., N] bytes to [..., 2N] floats. The low four bits come first."""
    codes, magnitudes = packed.view(torch.uint8).int(), torch.tensor(_FP4_MAGNITUDES)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1)].flatten(
        -2
    )
