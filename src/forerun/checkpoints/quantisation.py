"""Quantised checkpoints: how transformers is to load one, and widening block-scaled FP8."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.hub_kernels import get_kernel, lazy_load_kernel

from forerun.models.quantised import is_dense, method_of

Block = tuple[int, int]
SCALE_SUFFIX = "_scale_inv"
# DeepSeek-V4 stores `X.scale` beside `X.weight`, and may have experts in FP4: two values to a byte.
_V4_SCALE = ".scale"
_MXFP4_KERNELS = "kernels-community/gpt-oss-triton-kernels"
_FP4_BLOCK = (1, 32)
_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def stored_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config` in a checkpoint's `config.json`. Empty if it has none."""
    text_config = config.get("text_config") or {}
    return dict(config.get("quantization_config") or text_config.get("quantization_config") or {})


def fp8_block(options: Mapping[str, Any], source: str) -> Block | None:
    """The block of weights that share a scale, or None for anything but block-scaled FP8."""
    if method_of(options, source) != "fp8" or not options.get("weight_block_size"):
        return None
    rows, columns = options["weight_block_size"]
    return rows, columns


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def options_for(device: torch.device, options: dict[str, Any], source: str) -> dict[str, Any]:
    """A checkpoint's options, with those that keep it as narrow as `device` can run it.

    transformers decides by the machine, which may have a GPU that the model isn't to run on.
    """
    method = method_of(options, source)
    if method == "compressed-tensors" and has_fp8(device):
        return {"use_optimized_inference": True} | options
    if method not in ("fp8", "mxfp4") or options.get("dequantize"):
        return options
    if method == "mxfp4" or has_fp8(device):
        try:
            _load_kernels(method, device)
            return options
        # The hub's client and the kernels' own imports raise errors of many kinds.
        except Exception as error:
            warnings.warn(
                f"{source} is widened from {method.upper()}, and takes as much memory as an "
                f"unquantised model: transformers couldn't load its kernels from the hub ({error})",
                stacklevel=2,
            )
    return options | {"dequantize": True}


def _load_kernels(method: str, device: torch.device) -> None:
    """Those that transformers' modules will ask for."""
    if method == "mxfp4":
        get_kernel(_MXFP4_KERNELS, version=1)
        if device.type == "cuda":
            return
    if lazy_load_kernel(name := "megablocks" if method == "mxfp4" else "finegrained-fp8") is None:
        raise ImportError(f"{name} isn't available")


def widen_joined_heads(
    tensors: dict[str, Tensor], block: Block, head_size: int, dtype: torch.dtype, source: str
) -> list[str]:
    """Widens in `tensors`, and names, each `k_proj` and `v_proj` that were quantised together.

    In some of MiMo-V2-Flash's layers, a head's blocks run on from its keys' rows into its values'.
    No FP8 kernel takes that. It shows in the keys' scales, which are too many for one grid.
    """
    widened: list[str] = []
    for key in [n for n in tensors if n.endswith(".k_proj.weight") and n + SCALE_SUFFIX in tensors]:
        heads, blocks = len(tensors[key]) // head_size, len(tensors[key + SCALE_SUFFIX])
        if blocks == heads * -(-head_size // block[0]) != -(-heads * head_size // block[0]):
            names = key, key.replace(".k_proj.", ".v_proj.")
            joined = {
                key + end: torch.cat([tensors[n + end].unflatten(0, (heads, -1)) for n in names], 1)
                for end in ("", SCALE_SUFFIX)
            }
            parts = dequantise(joined, block, dtype, source)[key].tensor_split([head_size], 1)
            for name, part in zip(names, parts, strict=True):
                tensors[name] = part.flatten(0, 1)
                del tensors[name + SCALE_SUFFIX]
            widened += names
    return widened


def cast_unquantised(model: Any, dtype: torch.dtype) -> None:
    """transformers leaves a bitsandbytes model's other weights in their stored dtype."""
    stored = model.dtype
    for weight in model.parameters():
        if is_dense(weight) and weight.dtype == stored:
            weight.data = weight.data.to(dtype)


def exempting(options: Mapping[str, Any], weights: Iterable[str]) -> dict[str, Any]:
    """FP8's options, with the modules of these `weights` left dense too."""
    listed = options.get("modules_to_not_convert") or options.get("ignored_layers") or []
    # Given any list, transformers no longer spares the head by itself.
    modules = [*listed, "lm_head", *(name.removesuffix(".weight") for name in weights)]
    return {**options, "modules_to_not_convert": modules}


def widen_drafter(
    tensors: Mapping[str, Tensor], options: Mapping[str, Any], dtype: torch.dtype, source: str
) -> dict[str, Tensor]:
    """A drafter's layers are dense, however its checkpoint stores them."""
    if method_of(options, source) == "compressed-tensors":
        tensors = _decompress(tensors, options)
    return dequantise(tensors, fp8_block(options, source), dtype, source)


def _decompress(tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    schemes = [QuantizationScheme(**each) for each in options["config_groups"].values()]
    widened = dict(tensors)
    for module in [n.removesuffix(".weight_scale") for n in widened if n.endswith(".weight_scale")]:
        # A target that names the module outranks one that names its class.
        named = [each for each in schemes if any(match_name(module, t) for t in each.targets)]
        for scheme in (named or [each for each in schemes if "Linear" in each.targets])[:1]:
            names = [name for name in widened if name.rpartition(".")[0] == module]
            parts = {name.rpartition(".")[2]: widened.pop(name) for name in names}
            compressor = BaseCompressor.get_value_from_registry(scheme.format or options["format"])
            parts = compressor.decompress(parts, scheme)
            widened |= {f"{module}.{key}": parts[key] for key in ("weight", "bias") if key in parts}
    return widened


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
                "but the only quantisation that can be widened is a matrix in block-scaled FP8, "
                "with its block size in config.json"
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
