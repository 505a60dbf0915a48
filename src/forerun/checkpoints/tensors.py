"""Reading a checkpoint's files, and loading tensors strictly."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder or of a hub repository, or None if it has no such file."""
    path = Path(source)
    # The oldest hub ids, such as gpt2, have no owner.
    could_be_id = len(path.parts) == 1 or (len(path.parts) == 2 and not path.parent.is_dir())
    if not path.is_dir() and (path.exists() or source.startswith(".") or not could_be_id):
        raise FileNotFoundError(f"{source} is not a folder, nor a hub id of the form owner/name")
    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def read_json(source: str, name: str = "config.json") -> dict[str, Any]:
    path = _required(source, name)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def tensor_files(source: str) -> dict[str, str]:
    """The file that holds each tensor of a safetensors checkpoint. No shard is opened."""
    if find_file(source, INDEX):
        return read_json(source, INDEX)["weight_map"]
    with _opened(source, WEIGHTS) as file:
        return dict.fromkeys(file.keys(), WEIGHTS)


def read_tensors(source: str, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Some tensors of a checkpoint, or all. Only the shards that hold them are fetched and read."""
    files = tensor_files(source)
    names_by_file = defaultdict(set)
    for name in files if names is None else names:
        names_by_file[files[name]].add(name)
    tensors: dict[str, Tensor] = {}
    for file_name, wanted in names_by_file.items():
        with _opened(source, file_name) as file:
            if absent := wanted.difference(file.keys()):
                raise ValueError(f"can't load {source}: {min(absent)} is missing from {file_name}")
            tensors |= {name: file.get_tensor(name) for name in sorted(wanted)}
    return tensors


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's tensors, under the names that a checkpoint has for them."""
    return {name.replace(".wrapped.", "."): tensor for name, tensor in module.state_dict().items()}


def load_strictly(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    """Copies `found` into `wanted`. A missing, extra or misshapen tensor is an error."""
    check_tensors(wanted, found, source)
    with torch.no_grad():
        for name, tensor in wanted.items():
            tensor.copy_(found[name])


def check_tensors(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    faults += [f"{name} is unexpected" for name in found if name not in wanted]
    faults += [
        f"{name} has shape {list(found[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise ValueError(f"can't load {source}: {'; '.join(faults[:8])}{more}")


@contextmanager
def _opened(source: str, name: str) -> Iterator[Any]:
    path = _required(source, name)
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None


def _required(source: str, name: str) -> Path:
    path = find_file(source, name)
    if path is None:
        raise FileNotFoundError(f"{source} has no {name}")
    return path
