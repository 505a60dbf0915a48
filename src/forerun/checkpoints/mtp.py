"""Loading published MTP layers of a family that isn't built in."""

from forerun.checkpoints.drafter import CheckpointLoader
from forerun.checkpoints.families import MTPFamily
from forerun.checkpoints.target import Target
from forerun.drafters import MTPDrafter


def load_mtp(source: str, target: Target, family: MTPFamily | None = None) -> MTPDrafter:
    """Loads the MTP layers of a whole checkpoint, or of a folder or repository that has only them.

    Args:
        family: How they are stored. By default, as the target's model type has them.
    """
    loader = CheckpointLoader(target)
    return loader.build(loader.open_mtp(source, family))
