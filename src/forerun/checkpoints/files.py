"""Where a checkpoint's files are: a folder, or one commit of a hub repository."""

import json
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id

CONFIG = "config.json"
Location = str | PathLike[str]


class Checkpoint(str):
    """A folder or a hub id, which also knows its revision and cache.

    The first file that is asked for settles the commit, in one request. All others come from that
    commit, and take no request once they are in the cache.
    """

    revision: str | None
    cache_dir: Path
    _path: Path

    def __new__(
        cls, name: Location, revision: str | None = None, cache_dir: Location | None = None
    ) -> Self:
        self = super().__new__(cls, fspath(name))
        self.revision = revision
        self.cache_dir = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        # Made absolute now, as the working directory may change before a file is read.
        self._path = Path(name).expanduser().absolute()
        return self

    @staticmethod
    def of(source: Location) -> "Checkpoint":
        return source if isinstance(source, Checkpoint) else Checkpoint(source)

    @property
    def is_local(self) -> bool:
        return self._path.is_dir()

    @cached_property
    def folder(self) -> Path:
        """The folder itself, or the commit's in the cache, which may hold only some files yet."""
        if self.is_local:
            if self.revision is not None:
                raise ValueError(f"{self} is a folder, so it has no revision {self.revision!r}")
            return self._path
        if not self._could_be_hub_id():
            raise FileNotFoundError(f"{self} is not a folder, nor a hub id of the form owner/name")
        return self._hub_folder()

    @property
    def pretrained_arguments(self) -> dict[str, Any]:
        """What makes transformers' `from_pretrained` read these very files."""
        name, folder = "pretrained_model_name_or_path", self.folder
        if self.is_local:
            return {name: str(folder), "trust_remote_code": False}
        place = {name: str(self), "revision": folder.name, "cache_dir": str(self.cache_dir)}
        return place | {"trust_remote_code": False}

    def find_file(self, name: str) -> Path | None:
        """A file, fetched if need be. None if there is none; or, offline, none in the cache."""
        _ = self.folder  # a checkpoint that can't be had at all is an error
        try:
            return self.file(name)
        except FileNotFoundError:
            return None

    def file(self, name: str) -> Path:
        path, commit = self.folder / name, self.folder.name
        if path.is_file():
            return path
        # The cache also notes the files that a commit lacks.
        if self.is_local or try_to_load_from_cache(str(self), name, self.cache_dir, commit):
            raise FileNotFoundError(f"{self} has no {name}")
        return self._fetch(name, commit)

    def has_on_disk(self, *names: str) -> bool:
        return all((self.folder / name).exists() for name in set(names))

    def file_names(self) -> list[str]:
        """The files at the top of the checkpoint; or, offline, those of them in the cache."""
        names = [path.name for path in self.folder.iterdir()]
        if not self.is_local and not constants.is_offline_mode():
            names = list_repo_files(str(self), revision=self.folder.name)
        return sorted(name for name in names if "/" not in name)

    def cached_commits(self) -> list[Path]:
        """The folder of each commit of a hub repository that the cache holds."""
        repository = self.cache_dir / repo_folder_name(repo_id=str(self), repo_type="model")
        return sorted(repository.glob("snapshots/*"))

    def _hub_folder(self) -> Path:
        return self._fetch(CONFIG, self.revision).parent

    def _could_be_hub_id(self) -> bool:
        try:
            validate_repo_id(str(self))
        except HFValidationError:
            return False
        return not self._path.exists()

    def _fetch(self, name: str, revision: str | None) -> Path:
        label = f"{self} at revision {self.revision}" if self.revision else self
        try:
            return Path(
                hf_hub_download(str(self), name, revision=revision, cache_dir=self.cache_dir)
            )
        except (LocalEntryNotFoundError, OfflineModeIsEnabled) as error:
            raise FileNotFoundError(
                f"{label} is not a folder, its {name} isn't in the cache at {self.cache_dir}, and "
                f"the hub can't be reached ({error.__cause__ or error}). If it is cached "
                "elsewhere, pass cache_dir="
            ) from error
        except EntryNotFoundError as error:
            raise FileNotFoundError(f"{label} has no {name}") from error
        except HfHubHTTPError as error:
            raise OSError(
                f"{label} is not a folder, and the hub doesn't give its {name}: {error}"
            ) from error


def read_json(source: Location, name: str = CONFIG) -> dict[str, Any]:
    path = Checkpoint.of(source).file(name)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
