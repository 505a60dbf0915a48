"""Reading a checkpoint's tensors."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import filter as matching
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.checkpoints.files import Checkpoint, Location, read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Where quantised and fine-tuned releases often put the MTP layers, without indexing them.
MTP_WEIGHTS = "mtp.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
# safetensors refuses tensors that share memory, as tied ones do, or that are strided.
_CONVERT = (
    'python -c "import torch, safetensors.torch as st; st.save_file({k: v.contiguous().clone() '
    f"for k, v in torch.load('{PICKLED_WEIGHTS}', 'cpu', weights_only=True).items()}}, "
    f"'{WEIGHTS}')\""
)


class StoredTensors(Mapping[str, Tensor]):
    """A checkpoint's tensors by name. A shard is fetched and opened when one of its own is read.

    Args:
        files: The file that holds each tensor.
    """

    def __init__(self, checkpoint: Checkpoint, files: Mapping[str, str]) -> None:
        self._checkpoint, self._files = checkpoint, files
        self._shards: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Tensor:
        file = self._files[name]
        if file not in self._shards:
            self._shards[file] = _open(self._checkpoint, file)
        try:
            return self._shards[file].get_tensor(name)
        except SafetensorError:
            raise ValueError(
                f"can't load {self._checkpoint}: {name} is missing from {file}"
            ) from None

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def read_tensors(source: Location, names: Iterable[str] | None = None) -> Mapping[str, Tensor]:
    """Some tensors of a checkpoint, or all. Each is read when it is looked up."""
    checkpoint = Checkpoint.of(source)
    files = tensor_files(checkpoint)
    return StoredTensors(checkpoint, files if names is None else {n: files[n] for n in names})


def tensor_files(source: Location) -> dict[str, str]:
    """The file that holds each tensor of a safetensors checkpoint. No indexed shard is opened."""
    checkpoint = Checkpoint.of(source)
    files = model_files(checkpoint)
    if MTP_WEIGHTS not in files.values() and checkpoint.find_file(MTP_WEIGHTS):
        return _contents(checkpoint, MTP_WEIGHTS) | files
    return files


def model_files(checkpoint: Checkpoint) -> dict[str, str]:
    """`tensor_files` for the model alone, in transformers' order of preference, and then vLLM's."""
    if named := read_json(checkpoint).get("transformers_weights"):
        return _contents(checkpoint, named)
    for name in (WEIGHTS, INDEX):
        if checkpoint.find_file(name):
            return _contents(checkpoint, name)
    files: dict[str, str] = {}
    names = checkpoint.file_names()
    for name in matching(names, "*.safetensors"):
        contents = _contents(checkpoint, name)
        if twice := contents.keys() & files.keys():
            raise ValueError(
                f"{checkpoint} has no {INDEX} to say whether {min(twice)} is in "
                f"{files[min(twice)]} or in {name}"
            )
        files |= contents
    if not files and PICKLED_WEIGHTS in names:
        raise FileNotFoundError(
            f"{checkpoint} has no {WEIGHTS}, only {PICKLED_WEIGHTS}: a pickle, which Forerun "
            f"doesn't open. If you trust it, run this in a local copy of the folder: {_CONVERT}"
        )
    if not files:
        checkpoint.file(WEIGHTS)  # raises, with the reason
    return files


def _contents(checkpoint: Checkpoint, name: str) -> dict[str, str]:
    """The file of each tensor that a safetensors file holds, or that an index lists."""
    if not name.endswith(".json"):
        return dict.fromkeys(_open(checkpoint, name).keys(), name)
    files = read_json(checkpoint, name).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{name} of {checkpoint} has no weight_map from tensors to files")
    return files


def _open(checkpoint: Checkpoint, name: str) -> Any:
    path = checkpoint.file(name)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
