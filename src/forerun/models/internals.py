"""The private names of torch and transformers that have no public equal.

Each is read outright, with no default, so that a release which drops one fails here. oneDNN's
operators are in `packing.py`.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from transformers import GenerationConfig


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Every hook that runs before or after a module's `forward`, the process-wide ones too."""
    everywhere = nn.modules.module
    return [
        *everywhere._global_forward_pre_hooks.values(),
        *module._forward_pre_hooks.values(),
        *everywhere._global_forward_hooks.values(),
        *module._forward_hooks.values(),
    ]


def times_written(tensors: Iterable[Tensor]) -> int:
    """Counts writes in place, but not those through `.data`, nor any to an inference tensor."""
    return sum(tensor._version for tensor in tensors if not tensor.is_inference())


def uncompiled(compiled: Any) -> Any:
    """The module or function that `torch.compile` was given. Anything else is returned as it is."""
    if isinstance(compiled, OptimizedModule):
        return compiled._orig_mod
    return innermost_fn(compiled)


def uncompiled_name(name: str) -> str:
    """A name of a `state_dict()`, without the steps that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def generation_defaults() -> dict[str, Any]:
    """What `generate` fills in for the options that nobody set."""
    return GenerationConfig._get_default_generation_params()


def float32_modules(model: Any) -> tuple[str, ...]:
    """Parts of the names of the tensors that transformers keeps in float32 in any dtype."""
    return tuple(model._keep_in_fp32_modules_strict or ())


def has_same_code(module: Any, model: type[nn.Module]) -> bool:
    """Whether a module's `forward` is that of `model`. transformers copies code among families."""
    forwards = getattr(type(module), "forward", None), model.forward
    ours, theirs = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards)  # type: ignore[arg-type]
    parts = "co_code", "co_names", "co_consts"
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in parts)


def model_from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    """What the auto classes' `from_config` calls, for a class that has been chosen already."""
    return model_class._from_config(config, dtype=dtype)
