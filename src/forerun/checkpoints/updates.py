"""Replacing the weights of a loaded target and drafter, in place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forerun.checkpoints.target import Target
from forerun.drafters.formats.base import check_tensors
from forerun.models.fusion import refresh
from forerun.models.internals import times_written, uncompiled_name
from forerun.models.quantised import is_dense
from forerun.models.vocabulary import HeadRows


@torch.no_grad()
def update_weights(
    target: Target,
    drafter: Any,
    for_target: Mapping[str, Tensor],
    for_drafter: Mapping[str, Tensor],
) -> None:
    """Copies the given tensors in, and renews all that was derived from any weight.

    Given none, it takes up the weights that the caller's model has now.
    """
    if target.ranks is not None:
        raise ValueError("update_weights isn't supported with tensor_parallel")
    origin = target.origin
    if origin is not None and not for_target and not for_drafter:
        if change := origin.change():
            raise ValueError(f"the loaded model needs a new LLM, as {change}")
        for_target = origin.unshared_tensors()
    prefix = "" if origin is None else origin.prefix
    for_target = {uncompiled_name(key).removeprefix(prefix): new for key, new in for_target.items()}
    copies = []
    for name, module, found in [
        ("the target's new weights", target.model, for_target),
        ("the drafter's new weights", _as_module(drafter), for_drafter),
    ]:
        stored = dict(module.named_buffers()) | module.state_dict(keep_vars=True)
        wanted = {key: tensor for key, tensor in stored.items() if key in found}
        for key, tensor in wanted.items():
            if isinstance(tensor, nn.Parameter) and not is_dense(tensor):
                raise ValueError(f"{key} is quantised, so new values for it need a new LLM")
        check_tensors(wanted, found, name)
        copies += [(wanted[key], found[key]) for key in found]
    if any(destination.is_inference() for destination, _ in copies):
        raise ValueError("weights that were made in torch.inference_mode() can't be replaced")
    for destination, source in copies:
        destination.copy_(source)
    # Writes through `.data` weren't counted. This tells the other engines on the same tensors.
    torch.autograd.graph.increment_version(_watched(target, drafter))
    target.refresh(always=True)
    _refresh_drafter(drafter)


class WeightWatch:
    """Sees when another engine, or the model's owner, has written to an engine's weights."""

    def __init__(self, target: Target, drafter: Any) -> None:
        self._target, self._drafter = target, drafter
        self._watched = _watched(target, drafter)
        self._writes = times_written(self._watched)
        target.refresh()

    @torch.no_grad()
    def catch_up(self) -> bool:
        """Renews what was derived from the weights. True means that the caches are out of date."""
        if (writes := times_written(self._watched)) == self._writes:
            return False
        self._target.refresh()
        _refresh_drafter(self._drafter)
        self._writes = writes
        return True


def _watched(target: Target, drafter: Any) -> list[Tensor]:
    return [*target.watched, *list(_as_module(drafter).parameters())[:1]]


def _refresh_drafter(drafter: Any) -> None:
    modules = [*_as_module(drafter).modules()]
    head = getattr(getattr(drafter, "vocabulary", None), "head", None)
    if isinstance(head, HeadRows):
        head.refresh()
        modules += head.modules()
    refresh(modules)


def _as_module(drafter: Any) -> nn.Module:
    return drafter if isinstance(drafter, nn.Module) else nn.Module()
