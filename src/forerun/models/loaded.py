"""A model that the caller loaded: copying its modules, and telling when they have changed."""

import copy
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from forerun.models.internals import forward_hooks, uncompiled
from forerun.models.quantised import is_dense, is_quantised, stored_parts

_VALUES = (str, int, float, type(None), bytes, torch.dtype, torch.device)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_CODE = (type, FunctionType, ModuleType)
# These change no pass of ours, which runs in eval mode, at its own positions, on its own cache.
_IGNORED = {"training", "generation_config", "rope_deltas"}


def unwrap(model: Any) -> tuple[PreTrainedModel, str]:
    """The model inside PEFT's and `torch.compile`'s wrappers, and the prefix of its names there."""
    model, prefix = uncompiled(model), ""
    if not isinstance(model, PreTrainedModel) and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("PEFT's prompt and prefix tuning aren't supported")
        model, prefix = uncompiled(model.get_base_model()), "base_model.model."
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "the model must be a hub id, a folder, or a model of transformers' or PEFT's, not a "
            f"{type(model).__name__}"
        )
    for adapter, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError(f"the adapter {adapter!r} is an activated LoRA, which isn't supported")
    return model, prefix


class Outline:
    """All that decides what a model computes, except the values in its tensors.

    That is each attribute of each module and config, at any depth. So it needs no knowledge of how
    PEFT, or anyone else, switches a model's behaviour.

    Attributes:
        facts: Equal for as long as a `copy_of` the model computes what the model does.
        places: Where each tensor is in memory.
        tensors: The tensors, by id.
        shared: What a copy takes as it is, by id: hooks, code, and objects that can't be seen into.
    """

    def __init__(self, model: nn.Module) -> None:
        self.facts: list[Any] = []
        self.places: list[Any] = []
        self.tensors: dict[int, Tensor] = {}
        self.shared: dict[int, Any] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._note(model)
        del self._seen

    def _note(self, value: Any) -> None:
        facts, key = self.facts, id(value)
        if isinstance(value, _VALUES):
            facts.append(value)
        elif key in self._seen:
            facts.append(self._seen[key][0])
        elif key in self.shared or (parts := self._parts(value)) is None:
            self.shared[key] = value
            facts.append(key)
        else:
            self._seen[key] = len(self._seen), value
            facts += type(value), len(parts)
            for part in parts:
                self._note(part)

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            self.places += [(t.device, t.data_ptr(), t.stride()) for t in stored_parts(value)]
            return [value.dtype, *value.shape, *([vars(value)] if _has_state(value) else [])]
        if isinstance(value, _CONTAINERS):
            return [*value, *value.values()] if isinstance(value, dict) else [*value]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, _CODE) or not hasattr(value, "__dict__"):
            return None
        parts: list[Any] = []
        for name, part in vars(value).copy().items():
            # Most of a module's attributes are empty tables of hooks.
            if (not isinstance(part, _CONTAINERS) or part) and name not in _IGNORED:
                parts += name, part
        if isinstance(value, nn.Module):
            hooks = forward_hooks(value)
            self.shared.update((id(hook), hook) for hook in hooks)
            parts += type(value).forward, *hooks
        return parts


def _has_state(tensor: Tensor) -> bool:
    """Whether this is a weight that keeps its scales as attributes, as bitsandbytes' do."""
    return (
        type(tensor) is not nn.Parameter
        and issubclass(type(tensor), nn.Parameter)
        and not is_dense(tensor)
    )


def weights_digest(model: nn.Module) -> int:
    """A 128-bit hash of every byte of the weights and buffers of a model on the CPU."""
    digest = xxhash.xxh3_128()
    for tensor in chain(*map(stored_parts, (*model.parameters(), *model.buffers()))):
        if tensor.is_cpu:
            content = tensor.detach().contiguous().view(-1).view(torch.uint8)
            # Not `numpy()`, which would leave the caller's storage unable to be resized.
            digest.update(np.from_dlpack(content).data)
    return digest.intdigest()


def copy_of(
    model: PreTrainedModel, dtype: torch.dtype | None, device: str | torch.device | None
) -> PreTrainedModel:
    """Modules of our own over the model's hooks, and over its tensors unless they are converted."""
    outline, casts = Outline(model), dtype not in (None, model.dtype)
    moves = device is not None and torch.empty(0, device=device).device != model.device
    if (casts or moves) and is_quantised(model):
        raise ValueError(
            f"a quantised model can't be converted: it is in {model.dtype} on {model.device}, so "
            f"load it in {dtype or model.dtype} on {device or model.device}"
        )
    shared: dict[int, Any] = dict(outline.shared)
    for key, tensor in outline.tensors.items():
        is_weight = isinstance(tensor, nn.Parameter)
        # Buffers keep their precision: rotary frequencies must stay in float32.
        wanted = dtype if casts and is_weight and tensor.is_floating_point() else None
        moved = tensor.detach().to(device=device, dtype=wanted, copy=casts)
        if _has_state(tensor):
            shared[key] = moved.as_subclass(type(tensor))
        else:
            shared[key] = nn.Parameter(moved, requires_grad=False) if is_weight else moved
    own = copy.deepcopy(model, shared)
    # A first pass changes this state, so the two models can't share it.
    for key, tensor in outline.tensors.items():
        if _has_state(tensor):
            vars(shared[key]).update(copy.deepcopy(vars(tensor), shared))
    for module, original in zip(list(own.modules()), model.modules(), strict=True):
        for name, child in list(module.named_children()):
            setattr(module, name, uncompiled(child))
        # A compiled `forward` is a function, and so would go on running the original.
        forward = vars(module).get("forward")
        if forward is not None and uncompiled(forward) == MethodType(
            type(module).forward, original
        ):
            del module.forward
    return own
