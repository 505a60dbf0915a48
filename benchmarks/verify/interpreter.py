"""Runs Triton kernels on CPU tensors, and counts what they launch and read.

`TRITON_INTERPRET=1` must be set before Triton is first imported.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from forerun.kernels import backend


class _LoopIndex(int):
    def to(self, dtype: object) -> int:
        return int(self)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Sends our launchers to Triton, and fills two gaps that the peers' kernels would meet."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang_core

    def patch_loops(language: Any, scope: Any) -> None:
        patch_language(language, scope)
        scope.set_attr(language, "range", lambda *bounds, **hints: map(_LoopIndex, range(*bounds)))

    with (
        mock.patch.object(backend, "uses_triton", return_value=True),
        mock.patch.object(libdevice, "log1p", lambda x: tl.log(1 + x)),
        mock.patch.object(interpreter, "_patch_lang_core", patch_loops),
    ):
        yield


@dataclass
class Traffic:
    launches: int = 0
    bytes_read: int = 0


@contextlib.contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Counts launches and loads. A PyTorch operation is one launch, which reads its inputs."""
    from triton.runtime import interpreter

    traffic = Traffic()
    launch, load = (
        interpreter.GridExecutor.__call__,
        interpreter.InterpreterBuilder.create_masked_load,
    )

    def counted_launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        traffic.launches += 1
        with _disable_current_modes():
            launch(executor, *args, **kwargs)

    def counted_load(builder: Any, pointers: Any, mask: Any, *args: Any) -> Any:
        values = load(builder, pointers, mask, *args)
        traffic.bytes_read += int(mask.data.astype(bool).sum()) * values.data.itemsize
        return values

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not func.is_view and "empty" not in func.name():
                traffic.launches += 1
                traffic.bytes_read += sum(arg.nbytes for arg in args if torch.is_tensor(arg))
            return func(*args, **kwargs or {})

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", counted_launch),
        mock.patch.object(interpreter.InterpreterBuilder, "create_masked_load", counted_load),
        Operations(),
    ):
        yield traffic
