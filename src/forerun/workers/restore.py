"""Saving the host's attention metadata, and putting it back in place."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from forerun.host import AttentionMetadata

_WITH_CONTENTS = (Tensor, dict, set, list, tuple)


class SavedMetadata:
    """After `restore`, each declared field is the object it was, with its old contents.

    Restoring allocates nothing, so it also works when memory has just run out.
    """

    def __init__(self, metadata: AttentionMetadata) -> None:
        self._metadata = metadata
        self._fields = {name: getattr(metadata, name) for name in metadata.spec_dec_fields}
        self._contents: ExitStack | None = None
        # A plain object has no contents to save, and then `torch.compile` can trace all of this.
        if any(isinstance(each, _WITH_CONTENTS) for each in self._fields.values()):
            tensors: list[Tensor] = []
            with ExitStack() as undo:
                _save_contents(tuple(self._fields.values()), undo.callback, tensors)
                if tensors:
                    undo.enter_context(_KeptInPlace(tensors))
                self._contents = undo.pop_all()

    def restore(self) -> None:
        try:
            if self._contents is not None:
                self._contents.close()
        finally:
            for name, value in self._fields.items():
                setattr(self._metadata, name, value)


class _KeptInPlace(TorchFunctionMode):
    """A storage that grows frees its memory, so whatever may grow one is tried on a copy."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        # Compiled as a frame of its own, it would be reused for another `func`.
        self._uncompiled = torch.compiler.disable(self._call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._uncompiled(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        resizes = getattr(func, "__name__", "").startswith("resize")
        outputs = args[0] if resizes else kwargs.get("out")
        moved = []
        for tensor in [outputs] if isinstance(outputs, Tensor) else outputs or ():
            if (storage := tensor.untyped_storage()) in self._storages:
                moved.append((tensor, storage))
                _move(tensor, storage.clone())
        result = func(*args, **kwargs)
        for tensor, storage in moved:
            if tensor.untyped_storage().nbytes() == storage.nbytes():
                _move(tensor, storage.copy_(tensor.untyped_storage()))
        return result


def _move(tensor: Tensor, storage: Any) -> None:
    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _save_contents(value: Any, on_exit: Callable[..., Any], tensors: list[Tensor]) -> None:
    if isinstance(value, Tensor):
        tensors.append(value)
        # `alias` keeps the storage and the shape, which an in-place change could lose.
        alias = value.detach()
        on_exit(_put_back_tensor, value, alias, _distinct(alias).clone())
    elif isinstance(value, dict | set):
        on_exit(value.update, value.copy())
        on_exit(value.clear)
    elif isinstance(value, list):
        on_exit(value.__setitem__, slice(None), value.copy())
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _save_contents(item, on_exit, tensors)


def _put_back_tensor(tensor: Tensor, alias: Tensor, contents: Tensor) -> None:
    # Inference mode may write to any tensor, whichever mode it was made in.
    with torch.inference_mode():
        if (tensor.shape, tensor.stride(), tensor.data_ptr()) != (
            alias.shape,
            alias.stride(),
            alias.data_ptr(),
        ):
            tensor.set_(alias)  # type: ignore[call-overload]
        _distinct(alias).copy_(contents)


def _distinct(tensor: Tensor) -> Tensor:
    """A view without the repeats of an expanded tensor, which can't be written to."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
