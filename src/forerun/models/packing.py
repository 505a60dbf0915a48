"""Weights laid out for speed: joined into fewer products, and on a CPU packed for oneDNN."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.models.int8 import Int8Matrix
from forerun.models.internals import forward_hooks

# Below this, the call costs more than the product.
MIN_PACKED_WEIGHTS = 1 << 15
HUGE_PAGE = 2 << 20
# Linux's advice to gather a range into huge pages at once. Python's `mmap` lacks the name.
MADV_COLLAPSE = 25


class Rights(NamedTuple):
    """What may be done with a model's weights, for speed.

    Attributes:
        may_move: They are ours alone, and may become views of one matrix. On a GPU, weights that
            must stay where they are take a product each, as a copy would double their memory.
        may_drop: Whether a CPU's packed copy of a given weight may be the only one.
    """

    may_move: bool = True
    may_drop: Callable[[Tensor], bool] = lambda weight: False


class Projection:
    """Linear layers that read the same rows, run as one. Their outputs lie side by side."""

    def __init__(self, linears: Sequence[Any], rights: Rights) -> None:
        self._parts = [(linear.weight, linear.bias) for linear in linears]
        self._packed: _PackedMatrix | None = None
        self._int8: Int8Matrix | None = None
        weights, biases = zip(*self._parts, strict=True)
        sizes = [len(weight) for weight in weights]
        if _gains_by_packing(weights):
            self._packed, self._bias = _PackedMatrix(_join(weights)), _join_biases(biases)
            if all(map(rights.may_drop, weights)):
                for index, linear in enumerate(linears):
                    rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
                    linear.weight = PackedWeight(self._packed, rows)
                self._parts = [(linear.weight, linear.bias) for linear in linears]
        elif rights.may_move and len(linears) > 1:
            weight, bias = _join(weights), _join_biases(biases)
            for index, linear in enumerate(linears):
                linear.weight.data = weight.split(sizes)[index]
                if bias is not None:
                    linear.bias.data = bias.split(sizes)[index]
            self._parts = [(weight, bias)]

    def __call__(self, rows: Tensor) -> Tensor:
        if self._int8 is not None and rows.numel() <= self._int8.max_inputs:
            return self._int8.multiply(rows, self._bias)
        if self._packed is not None:
            return self._packed.multiply(rows, self._bias)
        outputs = [F.linear(rows, weight, bias) for weight, bias in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def add_to(self, total: Tensor, rows: Tensor) -> Tensor:
        """Adds the output for `rows` [T, in] to `total` [T, out], in place."""
        if (
            (self._packed or self._int8) is None
            and len(self._parts) == 1
            and self._parts[0][1] is None
        ):
            return total.addmm_(rows, self._parts[0][0].T)
        return total.add_(self(rows))

    def refresh(self) -> None:
        """Catches up with a change to the layers' weights."""
        if self._int8 is not None:
            self.quantise()
        if self._packed is not None:
            weights, biases = zip(*self._parts, strict=True)
            self._bias = _join_biases(biases)
            if not isinstance(weights[0], PackedWeight):
                self._packed.write(_join(weights))

    def quantise(self) -> None:
        """Adds an int8 copy for passes over few rows, if it is large and the device has kernels."""
        weights, biases = zip(*self._parts, strict=True)
        is_large = sum(weight.numel() for weight in weights) >= MIN_PACKED_WEIGHTS
        if is_large and Int8Matrix.takes(weights[0]):
            self._int8, self._bias = Int8Matrix(_join(weights)), _join_biases(biases)


class _PackedMatrix:
    """An [out, in] matrix in oneDNN's layout. torch has only private operators for that."""

    def __init__(self, matrix: Tensor) -> None:
        self.write(matrix)

    def write(self, matrix: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(matrix, None)
        _ask_for_huge_pages(torch.ops.mkldnn.data_ptr(self.packed), matrix.nbytes)

    def read(self) -> Tensor:
        return self.packed.to_dense()

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(rows, self.packed, bias, "none", [], "")

    @staticmethod
    def takes(dtype: torch.dtype) -> bool:
        return torch.backends.mkldnn.is_available() and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )


class PackedWeight(nn.Parameter):
    """A weight whose values are held only as some rows of a packed matrix.

    Reading it unpacks a copy, and writing to it in place packs the result. A view of it, such as
    `weight[0]` or `weight.detach()`, is a view of that copy.
    """

    _matrix: _PackedMatrix
    _rows: slice
    _VALUES = frozenset(("data", "T", "mT", "H", "mH", "real"))
    _METADATA = frozenset(
        ("size", "dim", "numel", "element_size", "is_floating_point", "is_inference", "__len__")
    )

    def __new__(cls, matrix: _PackedMatrix, rows: slice) -> "PackedWeight":
        # One NaN with the weight's shape, so that any code that bypasses the unpacking shows.
        blank = torch.full((), torch.nan, dtype=matrix.packed.dtype, device="cpu")
        self = blank.expand(matrix.packed.shape)[rows].as_subclass(cls)
        self._matrix, self._rows = matrix, rows
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.clone(), requires_grad=False)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            attribute = func.__self__.__name__
            if (name, attribute) == ("__get__", "data"):
                return args[0]
            is_metadata = attribute not in cls._VALUES
        else:
            is_metadata = name in cls._METADATA or name == "requires_grad_"
        if is_metadata:
            return nn.Parameter.__torch_function__(func, types, args, kwargs)
        arguments = _unpacked(args)
        result = func(*arguments, **{key: _unpacked(value) for key, value in kwargs.items()})
        is_in_place = name in ("__setitem__", "__set__") or (name[-1] == "_" and name[-2] != "_")
        if is_in_place and isinstance(weight := args[0], cls):
            whole = weight._matrix.read()
            whole[weight._rows] = arguments[0].detach()
            weight._matrix.write(whole)
            torch.autograd.graph.increment_version(weight)
            return weight if result is arguments[0] else result
        return result


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference on the CPU. `weight` stays readable, but isn't what runs."""

    def __init__(self, linear: nn.Linear, rights: Rights) -> None:
        super().__init__()
        self.projections = (Projection([linear], rights),)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, rows: Tensor) -> Tensor:
        return self.projections[0](rows)


def is_unaltered(module: nn.Module) -> bool:
    """Whether nobody has changed what a module computes, with a hook or by replacing `forward`."""
    return not (forward_hooks(module) or "forward" in vars(module))


def packed(module: nn.Module, rights: Rights) -> nn.Module:
    """`module`, or its packed form if it is a large linear layer that oneDNN can run here."""
    is_plain = type(module) is nn.Linear and is_unaltered(module)
    if is_plain and _gains_by_packing([module.weight]):  # type: ignore[list-item]
        return PackedLinear(module, rights)  # type: ignore[arg-type]
    return module


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """A frozen linear layer over an existing [out, in] weight."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return packed(linear, Rights())


def release_files(model: nn.Module) -> None:
    """Copies out what still lies in a mapped file, once the large weights have been packed.

    A single norm's weight would keep the whole file mapped, and all that was read of it resident.
    """
    tensors = [*model.parameters(), *model.buffers()]
    dense = [tensor for tensor in tensors if not isinstance(tensor, PackedWeight)]
    if len(dense) < len(tensors):
        for tensor in dense:
            if type(tensor) in (Tensor, nn.Parameter) and not tensor.untyped_storage().resizable():
                tensor.data = tensor.clone()


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Weights stream about 5% faster from them. It is only advice, which Linux may decline."""
    start, end = address + -address % HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if sys.platform == "linux" and start < end:
        span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(*span, MADV_COLLAPSE)


def _unpacked(value: Any) -> Any:
    if isinstance(value, PackedWeight):
        return value._matrix.read()[value._rows]
    return type(value)(map(_unpacked, value)) if type(value) in (list, tuple) else value


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return (tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))).detach()


def _join_biases(biases: Sequence[Any]) -> Tensor | None:
    # Always a copy: a view could keep a file mapped.
    return None if biases[0] is None else torch.cat(list(biases)).detach()


def _gains_by_packing(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    return (
        type(first) is nn.Parameter
        and first.is_cpu
        and _PackedMatrix.takes(first.dtype)
        and sum(weight.numel() for weight in weights) >= MIN_PACKED_WEIGHTS
    )
