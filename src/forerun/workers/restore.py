"""Saving the host's attention metadata, and putting it back in place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from forerun.host import AttentionMetadata


@contextmanager
def restoring(metadata: AttentionMetadata) -> Iterator[None]:
    """However the block ends, each declared field is the object it was, with its old contents.

    Restoring allocates nothing, so it also works when memory has just run out.
    """
    with ExitStack() as undo:
        for name in metadata.spec_dec_fields:
            value = getattr(metadata, name)
            undo.callback(setattr, metadata, name, value)
            _save_contents(value, undo.callback)
        yield


def _save_contents(value: Any, on_exit: Callable[..., Any]) -> None:
    if isinstance(value, Tensor):
        # `alias` keeps the address and the shape, which an in-place resize would lose.
        alias = value.detach()
        on_exit(_put_back_tensor, value, alias, _distinct(alias).clone())
    elif isinstance(value, dict | set):
        on_exit(value.update, value.copy())
        on_exit(value.clear)
    elif isinstance(value, list):
        on_exit(value.__setitem__, slice(None), value.copy())
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _save_contents(item, on_exit)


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
