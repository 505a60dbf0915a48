"""The target: a model that is given by name, or already loaded."""

from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from forerun.checkpoints.files import Checkpoint, Location
from forerun.checkpoints.origin import LoadedCheckpoint, Origin
from forerun.checkpoints.parallel import load_sharded
from forerun.checkpoints.pretrained import load_pretrained
from forerun.models.causal_lm import CausalLM
from forerun.models.loaded import copy_of, unwrap
from forerun.models.quantised import is_quantised
from forerun.models.support import check_class

ModelSource = Location | nn.Module
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


class Target(CausalLM):
    """Loads a causal language model, and readies it for a host.

    A model that the caller loaded is left as it was: this runs a copy that shares its weights.

    Args:
        share_weights: False gives the weights up. They are moved or packed, for speed, and the
            caller's model must not be used again.
        revision, cache_dir: As in `from_pretrained`. Beside a loaded model, they say where its MTP
            layers are.

    Attributes:
        source: Where its files are. Empty for a model that came from none.
        origin: The caller's model, unless it was given up.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        model: ModelSource,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tensor_parallel: bool = False,
        share_weights: bool = True,
        *,
        revision: str | None = None,
        cache_dir: Location | None = None,
    ) -> None:
        if isinstance(dtype, str) and dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, not one of auto, {', '.join(DTYPES)}")
        wanted = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
        self.origin: Origin | None = None
        if isinstance(model, str | PathLike):
            is_placed = revision is None and cache_dir is None
            self.source = (
                Checkpoint.of(model) if is_placed else Checkpoint(model, revision, cache_dir)
            )
            own = _load(self.source, wanted, device, tensor_parallel)
        else:
            loaded, prefix = unwrap(model)
            if tensor_parallel or any(isinstance(each, DTensor) for each in loaded.parameters()):
                raise ValueError(
                    "for several ranks, give the model by name, with tensor_parallel=True"
                )
            check_class(loaded)
            self.source = LoadedCheckpoint.of_model(loaded, revision, cache_dir)
            own = copy_of(loaded, wanted, device)
            if share_weights:
                self.origin = Origin(loaded, prefix, own)
            elif not is_quantised(loaded):  # its libraries' weights can't be emptied
                loaded.to("meta")
        is_shared = self.origin is not None and self.origin.is_shared
        super().__init__(own, not is_shared, tensor_parallel)
        if self.origin is not None:
            # Only now, as compressed-tensors marks the caller's config in our copy's first pass.
            self.origin.note(loaded)


def _load(
    source: Checkpoint,
    dtype: torch.dtype | None,
    device: str | torch.device | None,
    tensor_parallel: bool,
) -> PreTrainedModel:
    if tensor_parallel and device is not None:
        raise ValueError("with tensor_parallel, each rank's device is chosen by its local rank")
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    model: Any = (
        load_sharded(source, dtype) if tensor_parallel else load_pretrained(source, dtype, place)
    )
    check_class(model)
    if not tensor_parallel and not is_quantised(model):
        model.to(place)
    return model.requires_grad_(False)
