"""What any launcher owes a captured step: no read-back, no recompiling, and a right replay."""

import contextlib
from unittest import mock

import torch

from forerun.testing.probes import NoDataDependence
from tests.kernels import sm90

_ALLOCATORS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default)


class _Guard(NoDataDependence):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if operator in _ALLOCATORS:
            result.fill_(torch.nan if result.is_floating_point() else 77)
        return result


@contextlib.contextmanager
def guarded():
    """Fails on any read-back, and fills new tensors with junk so that an unwritten part shows."""
    refuse = mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("tolist"))
    with refuse, _Guard():
        yield


def check_compiles_once(case, first, *others):
    """Fails if `case` needs a kernel for any other arguments that `case(*first)` didn't compile."""
    sm90.check(_launch_each, case, first, others)


def _launch_each(case, first, others):
    import triton

    def refuse(**details):
        raise AssertionError(f"compiles again: {details['repr']}")

    case(*first)
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", refuse):
        for arguments in others:
            case(*arguments)


def capture(function):
    """Returns a CUDA graph of `function()`, and the result that each replay overwrites."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
