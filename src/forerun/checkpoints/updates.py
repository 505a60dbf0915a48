"""Replacing the weights of a loaded target and drafter, in place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import check_tensors, stored_tensors
from forerun.models.fusion import refresh
from forerun.models.vocabulary import HeadRows


@torch.no_grad()
def update_weights(
    target: Target,
    drafter: Any,
    for_target: Mapping[str, Tensor],
    for_drafter: Mapping[str, Tensor],
) -> None:
    """Copies the given tensors in, and renews all that was derived from any weight."""
    if target.ranks is not None:
        raise ValueError("update_weights isn't supported with tensor_parallel")
    draft_module = drafter if isinstance(drafter, nn.Module) else nn.Module()
    copies = []
    for name, module, found in [
        ("the target's new weights", target.model, for_target),
        ("the drafter's new weights", draft_module, for_drafter),
    ]:
        wanted = {key: tensor for key, tensor in stored_tensors(module).items() if key in found}
        check_tensors(wanted, found, name)
        copies += [(wanted[key], found[key]) for key in found]
    for destination, source in copies:
        destination.copy_(source)

    modules = [*target.model.modules(), *draft_module.modules()]
    head = getattr(getattr(drafter, "vocabulary", None), "head", None)
    if isinstance(head, HeadRows):
        head.refresh()
        modules += head.modules()
    refresh(modules)
