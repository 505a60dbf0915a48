"""The target: a transformers model that runs on a host's attention."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from forerun.checkpoints.attention import IMPLEMENTATION, Attention, CacheKey
from forerun.checkpoints.packing import pack_linears
from forerun.host import FeatureLayer
from forerun.kernels.attention import AttentionKind

ModelSource = str | PathLike[str] | PreTrainedModel
DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


class Target:
    """Runs a causal language model over packed rows.

    A model that the caller loaded is left as it was: this runs a copy that shares its weights.

    Attributes:
        source: The model's hub id or folder, if it has one.
        max_positions: The longest sequence that it can run.
        is_recurrent: Whether some layers carry a state in place of a KV cache.
        cache_shapes: For each layer, its cache cell: (KV heads, key size + value size).
    """

    def __init__(
        self,
        model: ModelSource,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if isinstance(dtype, str) and dtype != "auto" and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, not one of auto, {', '.join(DTYPES)}")
        wanted = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
        if not isinstance(model, PreTrainedModel):
            model = _load(model, wanted)
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.model: Any = _copy_sharing_weights(model, wanted, device).eval()
        self.source: str = self.model.name_or_path
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        self.dtype: torch.dtype = self.model.dtype
        self.device: torch.device = self.model.device
        self.vocab_size: int = self.model.get_output_embeddings().weight.shape[0]
        self.max_positions = _max_positions(self.config)
        eos = self.model.generation_config.eos_token_id
        self.eos_token_ids: tuple[int, ...] = (eos,) if isinstance(eos, int) else tuple(eos or ())

        self.is_recurrent = False
        self.cache_shapes = self._check_attention()
        pack_linears(self.model)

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

    def _check_attention(self) -> dict[int, tuple[int, int]]:
        """Switches to our attention, and refuses a model that it wouldn't run exactly."""
        name, config = type(self.model).__name__, self.config
        layer_types = getattr(config, "layer_types", None) or []
        if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise ValueError(
                f"{name} has {', '.join(sorted(unknown))} layers, which aren't supported"
            )
        if not self.model._supports_attention_backend:
            raise ValueError(f"{name} can't run on another attention back end, as Forerun needs")
        self.model.set_attn_implementation(IMPLEMENTATION)

        probe = _Probe()
        row = torch.zeros(1, dtype=torch.long, device=self.device)
        with torch.inference_mode():
            self(row, row, probe, row)
        if [layer for layer, _, _ in probe.calls] != list(range(config.num_hidden_layers)):
            raise ValueError(f"{name} doesn't attend exactly once in each layer, as Forerun needs")
        for layer, _, kind in probe.calls:
            if not kind.causal:
                raise ValueError(f"{name} has bidirectional attention, which isn't supported")
            slides = bool(getattr(config, "sliding_window", None))
            if layer_types:
                slides = layer_types[layer] == "sliding_attention"
            if slides and kind.window is None:
                raise ValueError(f"{name} hides its sliding window from attention back ends")
        return {layer: shape for layer, shape, _ in probe.calls}


class _Probe:
    """Stands in for attention, to see what each layer asks of it."""

    def __init__(self) -> None:
        self.calls: list[tuple[int, tuple[int, int], AttentionKind]] = []

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        self.calls.append((cache.number, (keys.shape[1], keys.shape[2] + values.shape[2]), kind))
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> None:
        raise NotImplementedError("a target's layers always attend")


def _load(source: str | PathLike[str], dtype: torch.dtype | None) -> PreTrainedModel:
    model, report = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=dtype or "auto",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks the tensors {', '.join(missing[:5])}")
    return model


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
    # Past this length, LongRoPE changes the frequencies of every row in the batch.
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings
