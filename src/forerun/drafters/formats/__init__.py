"""Building a stored drafter from its config and tensors, on layers that the host supplies."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from forerun.drafters.formats.assistant import StoredAssistant
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.formats.distilled import StoredDistilled
from forerun.drafters.formats.draft_model import StoredDraftModel
from forerun.drafters.formats.dspark import StoredDSpark
from forerun.drafters.formats.eagle3 import StoredEagle3
from forerun.drafters.formats.mtp import StoredMTP
from forerun.drafters.formats.streams import StoredStreams
from forerun.drafters.formats.unknown import refuse_if_unknown

__all__ = ["LayerSpec", "StoredDrafter", "TargetParts", "build_drafter", "open_drafter"]

# The first that recognises a checkpoint reads it.
FORMATS: tuple[type[StoredDrafter], ...] = (
    StoredDistilled,
    StoredStreams,
    StoredEagle3,
    StoredDSpark,
    StoredAssistant,
    StoredDraftModel,
    StoredMTP,
)


def open_drafter(
    config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
) -> StoredDrafter:
    """Finds a checkpoint's format from its config and its tensors' names, and checks its fit."""
    stored = next(each for each in FORMATS if each.recognises(config, names))
    if stored in (StoredDraftModel, StoredMTP):
        refuse_if_unknown(config, names, source)
    return stored(config, names, target, source)


def build_drafter(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    target: TargetParts,
    source: str = "the checkpoint",
) -> Any:
    """The drafter in a checkpoint of any known format. It is loaded strictly, and frozen.

    Args:
        config: The checkpoint's `config.json`.
        tensors: Its tensors. Only the drafter's are looked up.
        source: What errors call it.
    """
    return open_drafter(config, tensors.keys(), target, source).build(tensors)
