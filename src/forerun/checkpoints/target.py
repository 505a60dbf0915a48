"""The target: a transformers model that runs on a host's attention."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from forerun.checkpoints.attention import IMPLEMENTATION, Attention
from forerun.checkpoints.fusion import speed_up
from forerun.checkpoints.packing import linear_of
from forerun.checkpoints.parallel import load_sharded
from forerun.checkpoints.pretrained import load_pretrained
from forerun.checkpoints.recurrent import hook_recurrent_layers
from forerun.checkpoints.support import check_class, probe_layers
from forerun.host import FeatureLayer, Ranks, VocabShards

ModelSource = str | PathLike[str] | PreTrainedModel
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


class Target:
    """Runs a causal language model over packed rows.

    A model that the caller loaded is left as it was: this runs a copy that shares its weights.
    `share_weights=False` gives the weights up: they are moved, for speed on a GPU, and the caller's
    model must not be used again.

    Attributes:
        source: The model's hub id or folder, if it has one.
        max_positions: The longest sequence that it can run.
        head: The whole output head.
        ranks, shards: Set under tensor parallelism, where a call gives this rank's logits only.
        is_recurrent: Whether some layers carry a state in place of a KV cache.
        cache_shapes: For each attention layer, its cache cell: (KV heads, key size + value size).
        state_shapes: For each recurrent layer, the shapes of a request's window and state.
    """

    def __init__(
        self,
        model: ModelSource,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tensor_parallel: bool = False,
        share_weights: bool = True,
    ) -> None:
        if isinstance(dtype, str) and dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, not one of auto, {', '.join(DTYPES)}")
        wanted = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
        self.model: Any = _own_model(model, wanted, device, tensor_parallel).eval()
        is_shared = isinstance(model, PreTrainedModel) and _storages(model) & _storages(self.model)
        if is_shared and not share_weights:
            model.to("meta")  # type: ignore[union-attr]
        self.source: str = self.model.name_or_path
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        self.dtype: torch.dtype = self.model.dtype
        self.device: torch.device = self.model.device
        self.vocab_size: int = self.model.get_output_embeddings().weight.shape[0]
        self.max_positions = _max_positions(self.config)
        eos = self.model.generation_config.eos_token_id
        self.eos_token_ids: tuple[int, ...] = (eos,) if isinstance(eos, int) else tuple(eos or ())

        self.model.set_attn_implementation(IMPLEMENTATION)
        hook_recurrent_layers(self.decoder, self.config.model_type)
        _choose_experts(self.model)
        probe = probe_layers(self.model, self)
        self.cache_shapes, self.state_shapes = probe.cache_shapes, probe.state_shapes
        self.is_recurrent = bool(self.state_shapes)
        speed_up(self.model, may_move=not (is_shared and share_weights))

        self.head: Any = self.model.get_output_embeddings()
        self.ranks = Ranks() if tensor_parallel else None
        self.shards = VocabShards(self.ranks, self.vocab_size, self.device) if self.ranks else None
        if self.shards is not None:
            rows = (tensor[self.shards.tokens] for tensor in self.head.parameters())
            self.model.set_output_embeddings(linear_of(*rows))

    def __call__(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        logit_rows: Tensor,
        features: Sequence[FeatureLayer] = ("final",),
    ) -> tuple[Tensor, Tensor]:
        """Runs T rows, and returns their joined features [T, F] and the logits [R, V]."""
        states: dict[FeatureLayer, Tensor] = {}

        def keep(name: FeatureLayer, module: nn.Module, inputs: Any, output: Any) -> None:
            states[name] = (output if isinstance(output, Tensor) else output[0])[0]

        with ExitStack() as hooks:
            for name in features:
                hooks.enter_context(self._module(name).register_forward_hook(partial(keep, name)))
            output = self.model(
                input_ids=input_ids[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=logit_rows,
                attn_metadata=attention,
            )
        joined = [states[name] for name in features]
        return joined[0] if len(joined) == 1 else torch.cat(joined, dim=1), output.logits[0]

    def _module(self, feature: FeatureLayer) -> nn.Module:
        if feature == "final":
            return self.decoder
        return self.model.get_input_embeddings() if feature < 0 else self.decoder.layers[feature]


def _own_model(
    model: ModelSource,
    dtype: torch.dtype | None,
    device: str | torch.device | None,
    tensor_parallel: bool,
) -> PreTrainedModel:
    """A model whose modules we are free to change."""
    if isinstance(model, PreTrainedModel):
        if tensor_parallel or any(isinstance(weight, DTensor) for weight in model.parameters()):
            raise ValueError("for several ranks, give the model by name, with tensor_parallel=True")
        check_class(model)
        return _copy_sharing_weights(model, dtype, device)
    if tensor_parallel and device is not None:
        raise ValueError("with tensor_parallel, each rank's device is chosen by its local rank")
    loaded = (load_sharded if tensor_parallel else load_pretrained)(fspath(model), dtype)
    check_class(loaded)
    if tensor_parallel:
        return loaded
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return _copy_sharing_weights(loaded, dtype, device)


def _storages(model: nn.Module) -> set[int]:
    return {weight.data_ptr() for weight in model.parameters()}


def _choose_experts(model: PreTrainedModel) -> None:
    """Gives MoE layers an implementation with fixed shapes, in place of the loop over experts."""
    stacks = [
        weight
        for module in model.modules()
        if hasattr(module, "has_gate")
        for weight in module.parameters(recurse=False)
    ]
    if not stacks:
        return
    # A grouped product takes no float64, and only rows of whole 16-byte words.
    if any(
        stack.dtype == torch.float64 or size * stack.dtype.itemsize % 16
        for stack in stacks
        for size in stack.shape[1:]
    ):
        model.set_experts_implementation("batched_mm")
    elif model.config.get_text_config()._experts_implementation == "eager":
        model.set_experts_implementation(
            "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
        )


def _copy_sharing_weights(
    model: PreTrainedModel, dtype: torch.dtype | None, device: str | torch.device | None
) -> PreTrainedModel:
    # Buffers keep their precision: rotary frequencies must stay in float32.
    shared: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for weight in model.parameters():
        convert = dtype not in (None, model.dtype) and weight.is_floating_point()
        moved = weight.detach().to(device=device, dtype=dtype if convert else None)
        shared[id(weight)] = nn.Parameter(moved, requires_grad=False)
    return copy.deepcopy(model, shared)


def _max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE changes the frequencies of every row in the batch.
    limits = [
        each["original_max_position_embeddings"]
        for each in (rope, *rope.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
    limit = min(limits, default=getattr(config, "max_position_embeddings", None))
    if limit is None:
        raise ValueError(f"a {config.model_type} model doesn't say how many positions it has")
    return limit
