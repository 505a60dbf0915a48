"""The launcher of the recurrent kernels."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from forerun.kernels import backend
from forerun.kernels.arguments import check_tensor
from forerun.kernels.layout import RowLayout
from forerun.kernels.recurrent import torch_backend
from forerun.kernels.recurrent.plan import KeptRows, RecurrentPlan


class RecurrentPass:
    """Runs the recurrent layers of one target pass, and later commits the accepted rows.

    Each row continues its parent's state, and a request's first row continues the state in its
    slot, or zeros if it is at position 0. No state changes before `commit`, so until then the pass
    can be dropped or run again. It keeps a few vectors per row, and on a GPU a state per
    prompt, but never a state per row.

    Args:
        layout: A request's rows are a tree if `tree.starts` is the cell of its first row, and a
            chain if it lies past its last.
    """

    def __init__(self, layout: RowLayout) -> None:
        self._plan = RecurrentPlan(layout)
        # By the address of the state, so that a layer that runs again replaces its own entry.
        self._stagers: dict[int, Callable[[KeptRows], Callable[[], object]]] = {}

    def convolve(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor
    ) -> Tensor:
        """A causal depthwise convolution along each row's branch, with no activation.

        Args:
            inputs: [T, channels], like the result. Leave them unchanged until `commit`.
            weight: [channels, width]. The last column applies to the row itself.
            bias: [channels].
            windows: [slots, width - 1, channels], the last committed inputs, oldest first.
        """
        check_tensor("windows", windows, [None, None, None])
        _, history, channels = windows.shape
        if not history:
            raise ValueError("a convolution must have a width of at least 2")
        check_tensor("inputs", inputs, [self._plan.layout.num_rows, channels], windows.dtype)
        check_tensor("weight", weight, [channels, history + 1])
        check_tensor("bias", bias, [channels])
        kernels = _back_end(windows)
        outputs = kernels.convolve(inputs, weight, bias, windows, self._plan)
        stager = partial(kernels.stage_windows, inputs, windows, self._plan)
        self._stagers[windows.data_ptr()] = stager
        return outputs

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        rates: Tensor,
        states: Tensor,
        *,
        delta_rule: bool,
    ) -> Tensor:
        """The gated delta rule, or Mamba-2's scan, along each row's branch. For each head:

            S <- exp(log_decay) S
            S <- S + rate (value - S key) key^T     the delta rule; the rate is beta
            S <- S + rate value key^T               Mamba-2; the rate is dt, key B and query C
            output = S query

        Args:
            queries, keys: [T, key heads, Dk], already normalised and scaled. Each serves as many
                consecutive heads. Leave `keys` and `log_decays` unchanged until `commit`.
            values: [T, heads, Dv], like the result.
            log_decays, rates: [T, heads].
            states: [slots, heads, Dv, Dk] float32.
        """
        check_tensor("states", states, [None, None, None, None], torch.float32)
        num_rows, (_, heads, value_size, key_size) = self._plan.layout.num_rows, states.shape
        check_tensor("keys", keys, [num_rows, None, key_size])
        check_tensor("queries", queries, keys.shape)
        check_tensor("values", values, [num_rows, heads, value_size])
        check_tensor("log_decays", log_decays, [num_rows, heads])
        check_tensor("rates", rates, [num_rows, heads])
        if heads % keys.shape[1]:
            raise ValueError(f"{keys.shape[1]} key heads can't serve {heads} heads")
        kernels = _back_end(states)
        outputs, updates = kernels.scan(
            queries, keys, values, log_decays, rates, states, self._plan, delta_rule
        )
        stager = partial(kernels.stage_states, updates, states, self._plan)
        self._stagers[states.data_ptr()] = stager
        return outputs

    def commit(self, path: Tensor, keeps_all: Tensor) -> None:
        """Advances every window and state of the pass by its request's accepted rows.

        If it runs out of memory, none has changed.

        Args:
            path: [B, P], a branch of each request's rows, counted from its first; then -1.
            keeps_all: [B] bool, true for a prefilling request, whose `path` is ignored.
        """
        batch = len(self._plan.layout.row_limits)
        check_tensor("path", path, [batch, None])
        check_tensor("keeps_all", keeps_all, [batch])
        kept = self._plan.kept_rows(path, keeps_all)
        writes = [stage(kept) for stage in self._stagers.values()]
        # Nothing below allocates.
        for write in writes:
            write()
        self._stagers.clear()


def _back_end(state: Tensor) -> ModuleType:
    if not state.is_contiguous():
        raise ValueError(f"a layer's state must be contiguous, got strides {state.stride()}")
    return backend.choose(torch_backend, state)
