"""Context managers that watch, break or record the operations that run inside them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")


def _allocates(operation: Any) -> bool:
    is_scalar = torch.Tag.data_dependent_output in operation.tags
    return not (operation._schema.is_mutable or operation.is_view or is_scalar)


class FailingAllocation(TorchDispatchMode):
    """Runs out of memory at one operation that allocates.

    Args:
        index: How many such operations succeed first.
        spare: Operations under a function of this name are left alone.
    """

    def __init__(self, index: int, spare: str | None = None) -> None:
        super().__init__()
        self._remaining, self._spare = index, spare

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _allocates(func):
            if self._remaining == 0:
                frames = traceback.walk_stack(None)
                if any(frame.f_code.co_name == self._spare for frame, _ in frames):
                    return func(*args, **kwargs or {})
            self._remaining -= 1
            if self._remaining == -1:
                raise torch.OutOfMemoryError(f"injected at {func}")
        return func(*args, **kwargs or {})


class _NoHostCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
            raise AssertionError(f"host read-back: Tensor.{func.__name__}()")
        return func(*args, **kwargs or {})


class NoDataDependence(TorchDispatchMode):
    """Fails on an operation that turns a tensor's values into a shape or a Python number."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        aten = torch.ops.aten
        if func in (aten.index.Tensor, aten.index_put_.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func in (aten.is_nonzero.default, aten.item.default):
            waits = True  # inference mode doesn't break these down into tagged operations
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = bool(tags & set(func.tags)) and kwargs.get("output_size") is None
        if waits:
            raise AssertionError(f"host read-back: {func} depends on a tensor's values")
        return func(*args, **kwargs)


@contextmanager
def no_read_back() -> Iterator[None]:
    """Fails on whatever would make the host wait for a GPU, on any device."""
    with _NoHostCopies(), NoDataDependence():
        yield


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, Any]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs[argument.name]
                self._overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]
        result = func(*args, **kwargs)
        # Some views, such as `reshape`, copy when they have to.
        if not func.is_view or _storage(tree_leaves(result)[0]) != _storage(args[0]):
            self._calls.append((func, args, kwargs, result))
        return result

    @torch.inference_mode()
    def undo(self) -> None:
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    @torch.inference_mode()
    def replay(self) -> None:
        for func, args, kwargs, recorded in self._calls:
            result = func(*args, **kwargs)
            if not func._schema.is_mutable:
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(old, Tensor):
                        old.copy_(new)


def capture_on_cpu(call: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
    """Does what capturing a CUDA graph does: `call` has no effect, and its replay runs no Python.

    Returns:
        The result, whose tensors each replay fills; and the replay.
    """
    recording = _Recording()
    try:
        with no_read_back(), recording:
            result = call()
    finally:
        recording.undo()
    return result, recording.replay
