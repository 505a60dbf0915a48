"""Recording a step's passes through the target and the drafter, and the weights that each reads."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

from torch import nn

from forerun import LLM
from forerun.checkpoints.target import Target
from forerun.drafters import DSparkDrafter, MTPDrafter

TARGET = "target"


class Pass(NamedTuple):
    name: str
    weight_bytes: int
    repeat: Callable[[], object]


class _Entry(NamedTuple):
    """A method that runs a pass."""

    name: str
    owner: Any
    method: str
    weight_bytes: int


def record_passes(llm: LLM) -> list[Pass]:
    """Runs one step, which must not be a graph's replay. Passes within passes aren't listed."""
    passes: list[Pass] = []
    is_inside = False

    def recording(entry: _Entry) -> Callable[..., Any]:
        original = getattr(entry.owner, entry.method)

        def run(*arguments: Any, **keywords: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return original(*arguments, **keywords)
            # The worker goes on to change the attention metadata.
            kept = [copy.copy(one) if hasattr(one, "spec_dec_fields") else one for one in arguments]
            repeat = partial(original, *kept, **keywords)
            passes.append(Pass(entry.name, entry.weight_bytes, repeat))
            is_inside = True
            result = original(*arguments, **keywords)
            is_inside = False
            return result

        return run

    with ExitStack() as patches:
        for entry in _entries(llm.target, llm.draft_model):
            patches.enter_context(mock.patch.object(entry.owner, entry.method, recording(entry)))
        llm.step()
    if (count := sum(one.name == TARGET for one in passes)) != 1:
        raise RuntimeError(f"the step ran the target {count} times")
    return passes


def _entries(target: Target, drafter: nn.Module | None) -> Iterator[_Entry]:
    """Embedding tables count for nothing, as a pass reads only a few of their rows."""
    decoder = target.decoder
    yield _Entry(TARGET, Target, "__call__", _bytes(decoder.layers, decoder.norm, target.head))
    yield _Entry("draft head", target.head, "forward", _bytes(target.head))
    if isinstance(drafter, MTPDrafter):
        yield _Entry("MTP layer", drafter, "forward", _bytes(drafter.layers[0]))
    elif isinstance(drafter, DSparkDrafter):
        attentions = [layer.wrapped.self_attn for layer in drafter.layers]
        stores = [part for one in attentions for part in (one.k_proj, one.k_norm, one.v_proj)]
        context_bytes = _bytes(drafter.fc, drafter.hidden_norm, *stores)
        yield _Entry("DSpark context", drafter, "store_context", context_bytes)
        yield _Entry("DSpark block", drafter, "forward", _bytes(drafter.layers, drafter.norm))
        yield _Entry("confidence head", drafter, "confidences", _bytes(drafter.confidence_head))
        yield _Entry("Markov bias", drafter, "logits", _bytes(drafter.markov_head.markov_w2))


def _bytes(*modules: nn.Module) -> int:
    return sum(weight.nbytes for module in modules for weight in module.parameters())
