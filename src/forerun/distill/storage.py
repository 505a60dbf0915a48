"""Writing files so that an interrupt, a full disk or a power cut costs no finished work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError

from forerun.checkpoints.files import read_json
from forerun.checkpoints.tensors import WEIGHTS
from forerun.drafters.formats.distilled import FORMAT_KEY

# Marks a drafter that we wrote in another project's layout.
MAKER_KEY = "distilled_with"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a temporary folder, whose files move into `folder` once all are on the disk.

    It lies inside `folder`, which may be a mount point, and may hold files of the user's.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".forerun-", dir=folder) as name:
        try:
            yield Path(name)
            # A drafter's weights go last: without them it counts as unfinished.
            paths = sorted(Path(name).iterdir(), key=lambda path: path.name == WEIGHTS)
            for path in paths:
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        except (OSError, SafetensorError) as error:
            raise OSError(f"can't write to {folder}: {error}") from error
        for path in paths:
            path.replace(folder / path.name)


def check_replaceable(out: Path, overwrite: bool) -> None:
    """Refuses a folder whose contents a new drafter would destroy."""
    has_config, has_weights = (out / "config.json").exists(), (out / WEIGHTS).exists()
    if not {FORMAT_KEY, MAKER_KEY} & read_json(str(out)).keys() if has_config else has_weights:
        raise ValueError(
            f"{out} holds a model that isn't a distilled drafter: choose another folder"
        )
    if has_weights and not overwrite:
        raise ValueError(f"{out} holds a drafter: choose another folder, or pass --overwrite")
