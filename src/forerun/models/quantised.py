"""Targets that stay quantised. Their library's modules run them, and their weights stay opaque."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from forerun.models.packing import PackedWeight

# As `quant_method` names them.
METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4", "torchao")


def method_of(options: Any, name: str) -> str | None:
    """The method in a `quantization_config`, if there is one. Refuses any but `METHODS`."""
    if not options:
        return None
    options = options if isinstance(options, Mapping) else vars(options)
    method = options.get("quant_method") or "an unnamed method"
    if "quant_method" not in options and "quant_algo" in options:
        method = f"ModelOpt's {options['quant_algo']}"
    method = getattr(method, "value", method)
    if method not in METHODS:
        raise ValueError(
            f"{name} is quantised with {method}, which isn't supported: use the unquantised "
            f"checkpoint, or one for {', '.join(METHODS)}"
        )
    # Once loaded, compressed-tensors' own options lie one level down.
    inner = options.get("quantization_config")
    if options.get("kv_cache_scheme") or getattr(inner, "kv_cache_scheme", None):
        raise ValueError(
            f"{name} quantises its KV cache (`kv_cache_scheme`), which isn't supported"
        )
    return method


def options_of(config: Any) -> Any:
    """The `quantization_config` of a transformers config, or of its text model's."""
    options = getattr(config, "quantization_config", None)
    return options or getattr(config.get_text_config(), "quantization_config", None)


def is_quantised(model: Any) -> bool:
    """torchao's `quantize_` leaves no mark in the config, so the weights count too."""
    return bool(options_of(model.config)) or not all(map(is_dense, model.parameters()))


def is_dense(weight: Any) -> bool:
    """Whether a weight's elements are its values, with no scales or packing to undo."""
    return (
        isinstance(weight, Tensor)
        and (isinstance(weight, PackedWeight | DTensor) or type(weight) in (Tensor, nn.Parameter))
        and weight.is_floating_point()
        and weight.dtype.itemsize > 1
    )


def stored_parts(tensor: Any) -> Iterator[Tensor]:
    """The tensors that take memory. One of torchao's is only a wrapper around several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from stored_parts(getattr(tensor, name))
    else:
        yield tensor


def vocab_size_of(model: Any) -> int:
    head = model.get_output_embeddings()
    return len(head.weight) if is_dense(getattr(head, "weight", None)) else head.out_features


def matrix_of(linear: Any, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The [out, `width`] matrix of any linear layer, which shows it by running the identity."""
    identity = torch.eye(width, dtype=dtype, device=device)
    columns, bias = linear(identity), getattr(linear, "bias", None)
    return (columns if bias is None else columns - bias).T


class Widening(nn.Module):
    """A quantised head or embedding, for drafters. Each read of `weight` makes a dense copy."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.module, self.bias = module, getattr(module, "bias", None)
        self._dtype, self._device = dtype, device

    @property
    def weight(self) -> Tensor:
        module = self.module
        with torch.no_grad():
            if isinstance(module, nn.Embedding):
                return module.weight.dequantize().to(self._dtype)
            return matrix_of(module, module.in_features, self._dtype, self._device).contiguous()

    def forward(self, inputs: Tensor) -> Tensor:
        if isinstance(self.module, nn.Embedding):
            return self.module(inputs)
        # bitsandbytes takes no more than three dimensions.
        return self.module(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


def readable(module: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A head or an embedding whose `weight` holds its values."""
    return module if is_dense(module.weight) else Widening(module, dtype, device)
