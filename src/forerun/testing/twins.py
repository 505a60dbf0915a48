"""Running each Triton kernel beside its PyTorch twin, on whatever a workload hands to it."""

import io
import pickle
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from forerun import kernels
from forerun.kernels import backend
from forerun.kernels.attention import PagedPlan
from forerun.kernels.layout import RowLayout

# Of the largest value that a call writes, by the narrowest float that it is given.
TOLERANCES = {2: 0.03, 4: 0.001, 8: 0.001}


@dataclass
class Tally:
    """How the calls of one launcher went.

    Attributes:
        difference: The largest between the twins' floats, as a fraction of the largest value.
        fault: What the first call that failed did wrong.
    """

    calls: int = 0
    difference: float = 0.0
    fault: str | None = None


def launchers() -> list[str]:
    """Every function that has two implementations, as `package.function`."""
    names = []
    for package in pkgutil.iter_modules(kernels.__path__):
        path = f"{kernels.__name__}.{package.name}"
        if package.ispkg and find_spec(f"{path}.triton_backend"):
            twin, kernel = (import_module(f"{path}.{side}_backend") for side in ("torch", "triton"))
            names += [
                f"{package.name}.{name}"
                for name, value in vars(kernel).items()
                if getattr(value, "__module__", "").startswith(kernel.__name__)
                and callable(getattr(twin, name, None))
                and not name.startswith("_")
            ]
    return names


@contextmanager
def beside_twins(tallies: dict[str, Tally]) -> Iterator[None]:
    """Repeats every Triton launch in PyTorch on the CPU, and compares all that the two write.

    It reads tensors back and affects every thread, so it is for eager steps in a test's process.
    """
    choose = backend.choose

    def choose_both(twin: ModuleType, tensor: Tensor) -> Any:
        chosen = choose(twin, tensor)
        return chosen if chosen is twin else _Both(chosen, twin, tallies)

    with mock.patch.object(backend, "choose", choose_both):
        yield


class _Both:
    def __init__(self, kernel: Any, twin: ModuleType, tallies: dict[str, Tally]) -> None:
        self._kernel, self._twin, self._tallies = kernel, twin, tallies

    def __getattr__(self, name: str) -> Callable[..., Any]:
        package = self._twin.__name__.split(".")[-2]
        tally = self._tallies.setdefault(f"{package}.{name}", Tally())

        def call(*args: Any, **kwargs: Any) -> Any:
            tally.calls += 1
            mirror = _Mirror((args, kwargs), tally)
            twin_args, twin_kwargs = mirror.arguments
            return mirror.run(
                lambda: getattr(self._kernel, name)(*args, **kwargs),
                lambda: getattr(self._twin, name)(*twin_args, **twin_kwargs),
            )

        return call


class _Mirror:
    """A call's arguments, with a copy on the CPU of each tensor in them."""

    def __init__(self, arguments: Any, tally: Tally) -> None:
        self._tally = tally
        args, kwargs = arguments
        # What a back end keeps in a plan is its own affair.
        args = [replace(each, shared={}) if isinstance(each, PagedPlan) else each for each in args]
        pickled, found = _take_apart((args, kwargs))
        self._tensors = [each for each in found if isinstance(each, Tensor)]
        self._layouts = [each.layout for each in args if _has_layout(each)]
        copies = [
            each.to("cpu", copy=True) if isinstance(each, Tensor) else torch.device("cpu")
            for each in found
        ]
        self._copies = [each for each in copies if isinstance(each, Tensor)]
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": copies.__getitem__})
        self.arguments = unpickler(io.BytesIO(pickled)).load()
        sizes = [each.element_size() for each in self._tensors if each.is_floating_point()]
        self._tolerance = TOLERANCES[min(sizes, default=4)]

    def run(
        self, kernel: Callable[[], Any], twin: Callable[[], Any], has_result: bool = True
    ) -> Any:
        """Runs both from the same state, and returns the kernel's result."""
        before = [tensor.to("cpu", copy=True) for tensor in self._tensors]
        for copy, value in zip(self._copies, before, strict=True):
            copy.copy_(value)
        result, expected = kernel(), twin()
        if callable(result):  # a deferred write
            return partial(self.run, result, expected, has_result=False)
        for tensor, copy, value in zip(self._tensors, self._copies, before, strict=True):
            self._compare("an argument", tensor.cpu(), copy, written=copy[copy != value])
        if has_result:
            for ours, theirs in zip(_tensors_in(result), _tensors_in(expected), strict=True):
                ours, theirs = self._real_rows(ours.cpu()), self._real_rows(theirs)
                self._compare("its result", ours, theirs, written=theirs)
        return result

    def _real_rows(self, result: Tensor) -> Tensor:
        """What a kernel gives for the rows that only pad a pass has no meaning."""
        for layout in self._layouts:
            if len(result) == layout.num_rows:
                return result[layout.is_real.cpu()]
        return result

    def _compare(self, what: str, ours: Tensor, theirs: Tensor, written: Tensor) -> None:
        tally = self._tally
        wrong = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if ours.is_floating_point() and wrong.any() and written.isfinite().any():
            differences = (ours.double() - theirs.double()).abs()[wrong]
            differences /= written[written.isfinite()].abs().max().double()
            tally.difference = max(tally.difference, float(differences.max()))
            wrong[wrong.clone()] = ~(differences <= self._tolerance)
        if wrong.any() and tally.fault is None:
            place = tuple(wrong.nonzero()[0].tolist())
            tally.fault = (
                f"in call {tally.calls}, {what} ({ours.dtype}, {list(ours.shape)}) differs in "
                f"{int(wrong.sum())} places: {ours[place].item():g} at {list(place)}, "
                f"where PyTorch has {theirs[place].item():g}"
            )


def _has_layout(argument: object) -> bool:
    return isinstance(getattr(argument, "layout", None), RowLayout)


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in _take_apart(value)[1] if isinstance(each, Tensor)]


def _take_apart(value: Any) -> tuple[bytes, list[Tensor | torch.device]]:
    """Pickles `value`, with each tensor and device in it replaced by its index in the list."""
    found: list[Tensor | torch.device] = []
    indices: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not isinstance(obj, Tensor | torch.device):
                return None
            if indices.setdefault(id(obj), len(found)) == len(found):
                found.append(obj)
            return indices[id(obj)]

        def reducer_override(self, obj: Any) -> Any:
            # What a layout has derived so far differs between the twins.
            if isinstance(obj, RowLayout):
                return RowLayout, tuple(getattr(obj, field.name) for field in fields(obj))
            return NotImplemented

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue(), found
