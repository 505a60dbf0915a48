"""The target: a model that is given by name, or already loaded."""

import copy
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from forerun.checkpoints.parallel import load_sharded
from forerun.checkpoints.pretrained import load_pretrained
from forerun.models.causal_lm import CausalLM
from forerun.models.support import check_class

ModelSource = str | PathLike[str] | PreTrainedModel
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


class Target(CausalLM):
    """Loads a causal language model, and readies it for a host.

    A model that the caller loaded is left as it was: this runs a copy that shares its weights.
    `share_weights=False` gives the weights up: they are moved, for speed on a GPU, and the caller's
    model must not be used again.
    """

    def __init__(
        self,
        model: ModelSource,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tensor_parallel: bool = False,
        share_weights: bool = True,
    ) -> None:
        if isinstance(dtype, str) and dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, not one of auto, {', '.join(DTYPES)}")
        wanted = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
        own = _own_model(model, wanted, device, tensor_parallel)
        is_shared = isinstance(model, PreTrainedModel) and _storages(model) & _storages(own)
        if is_shared and not share_weights:
            model.to("meta")  # type: ignore[union-attr]
        super().__init__(own, not (is_shared and share_weights), tensor_parallel)


def _own_model(
    model: ModelSource,
    dtype: torch.dtype | None,
    device: str | torch.device | None,
    tensor_parallel: bool,
) -> PreTrainedModel:
    """A model whose modules we are free to change."""
    if isinstance(model, PreTrainedModel):
        if tensor_parallel or any(isinstance(weight, DTensor) for weight in model.parameters()):
            raise ValueError("for several ranks, give the model by name, with tensor_parallel=True")
        check_class(model)
        return _copy_sharing_weights(model, dtype, device)
    if tensor_parallel and device is not None:
        raise ValueError("with tensor_parallel, each rank's device is chosen by its local rank")
    loaded = (load_sharded if tensor_parallel else load_pretrained)(fspath(model), dtype)
    check_class(loaded)
    if tensor_parallel:
        return loaded
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return _copy_sharing_weights(loaded, dtype, device)


def _storages(model: nn.Module) -> set[int]:
    return {weight.data_ptr() for weight in model.parameters()}


def _copy_sharing_weights(
    model: PreTrainedModel, dtype: torch.dtype | None, device: str | torch.device | None
) -> PreTrainedModel:
    # Buffers keep their precision: rotary frequencies must stay in float32.
    shared: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for weight in model.parameters():
        convert = dtype not in (None, model.dtype) and weight.is_floating_point()
        moved = weight.detach().to(device=device, dtype=dtype if convert else None)
        shared[id(weight)] = nn.Parameter(moved, requires_grad=False)
    return copy.deepcopy(model, shared)
