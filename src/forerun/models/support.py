"""Which targets run exactly on a host's attention and states. The rest are refused, by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forerun.kernels.attention import AttentionKind
from forerun.models.attention import CacheKey, cell_shape
from forerun.models.latent import is_sparse
from forerun.models.quantised import is_quantised, method_of, options_of, vocab_size_of
from forerun.models.recurrent import HYBRIDS, RECURRENT_LAYER
from forerun.models.sparse import Compressor

ATTENTION_LAYERS = ("full_attention", "sliding_attention")
COMPRESSED_LAYERS = ("compressed_sparse_attention", "heavily_compressed_attention")
# The second is what transformers 5.17 calls the first.
SPARSE_LAYERS = ("indexed_attention", "deepseek_sparse_attention", *COMPRESSED_LAYERS)
FEED_FORWARD_LAYERS = ("mlp", "moe")

# Options that act only on long sequences, or past the attention hook, so that no probe finds them.
_UNSUPPORTED_OPTIONS = {
    "attn_temperature_tuning": "attention that is scaled by the cache's length",
    "index_topk": "a sparse attention indexer",
    "cross_attention_layers": "cross-attention",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": "bidirectional attention",
}


class StateShapes(NamedTuple):
    """One request's share of a recurrent layer: (width - 1, channels), and (heads, Dv, Dk)."""

    window: tuple[int, ...]
    state: tuple[int, ...]


class RingShapes(NamedTuple):
    """One request's share of a layer that calls `attend_recent`.

    Attributes:
        rings: (rows, channels) of its window, and of its compressor's inputs if it has one.
        ratio, entry_size: How many tokens make an entry, and its channels.
    """

    rings: list[tuple[int, int]]
    ratio: int = 1
    entry_size: int = 0


def check_config(whole_config: Any, name: str) -> None:
    """Refuses what a config alone gives away, which is before any weight is read."""
    if whole_config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder model, which isn't supported")
    config = whole_config.get_text_config()
    known = {*ATTENTION_LAYERS}
    if config.model_type in HYBRIDS:
        known |= {RECURRENT_LAYER, *FEED_FORWARD_LAYERS}
    if is_sparse(config.model_type):
        known |= {*SPARSE_LAYERS, "index_topk"}
    if unknown := set(_layer_types(config)) - known:
        raise ValueError(f"{name} has {', '.join(sorted(unknown))} layers, which aren't supported")
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        # A multimodal model may be bidirectional among an image's tokens alone.
        if getattr(config, option, None) not in (None, False, [], "vision") and option not in known:
            raise ValueError(f"{name} has {feature} (`{option}`), which isn't supported")
    if not getattr(config, "is_causal", True):
        raise ValueError(f"{name} has bidirectional attention, which isn't supported")


def check_class(model: Any) -> None:
    """Refuses a model that isn't made to hand its attention over."""
    name, config = type(model).__name__, model.config.get_text_config()
    if model.get_output_embeddings() is None:
        raise ValueError(f"{name} has no language-model head")
    method_of(options_of(model.config), name)
    check_config(model.config, name)
    if not model.is_backend_compatible() and config.model_type not in HYBRIDS:
        raise ValueError(f"{name} can't run on another attention back end, as Forerun needs")


class Probe:
    """Stands in for a host, to see what each layer asks of it. No row of it sees another.

    Attributes:
        cache_shapes: For each attention layer, its `cell_shape`.
        ring_shapes: Those of each layer that keeps only its recent rows.
        state_shapes: Those of each recurrent layer.
    """

    def __init__(self) -> None:
        self.recurrence = self
        self.cache_shapes: dict[int, tuple[int, int]] = {}
        self.state_shapes: dict[int, StateShapes] = {}
        self.ring_shapes: dict[int, RingShapes] = {}
        self.kinds: list[tuple[int, AttentionKind]] = []
        self.first_inputs: Tensor | None = None

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        self.cache_shapes[cache.number] = cell_shape(keys, values)
        return self._watch(cache.number, queries, keys, values, kind)

    def attend_selected(
        self,
        cache: CacheKey,
        queries: Tensor,
        cells: Tensor,
        value_size: int,
        kind: AttentionKind,
        choice: object,
    ) -> tuple[Tensor, None]:
        return self.attend(cache, queries, cells[:, None], cells[:, None, :value_size], kind), None

    def attend_recent(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        kind: AttentionKind,
        compressor: Compressor | None,
    ) -> Tensor:
        assert kind.window is not None
        shapes = RingShapes([(kind.window, keys.shape[1])])
        if compressor is not None:
            ratio, span, inputs, pool, _ = compressor
            entry = pool(
                inputs[0].expand(1, span, -1), torch.arange(span, device=keys.device)[None]
            )
            shapes = RingShapes([*shapes.rings, (span, inputs.shape[1])], ratio, entry.shape[1])
        self.ring_shapes[layer] = shapes
        return self._watch(layer, queries, keys[:, None], keys[:, None], kind)

    def _watch(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        self.kinds.append((layer, kind))
        inputs = torch.cat([tensor.flatten(1) for tensor in (queries, keys, values)], dim=1)
        if self.first_inputs is None:
            self.first_inputs = inputs
        # Zeros, except that a NaN in any of a row's inputs comes through.
        return (inputs * 0).sum(1)[:, None, None].repeat(1, queries.shape[1], values.shape[2])

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> None:
        raise NotImplementedError("a target's layers always attend")

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.state_shapes[layer] = StateShapes((weight.shape[1] - 1, len(weight)), ())
        return inputs

    def scan(self, layer: int, *inputs: Tensor, delta_rule: bool) -> Tensor:
        _, keys, values, *_ = inputs
        state = (*values.shape[1:], keys.shape[2])
        self.state_shapes[layer] = self.state_shapes[layer]._replace(state=state)
        return values.clone()


Run = Callable[[Tensor, Tensor, Any, Tensor], tuple[Tensor, Tensor]]


@torch.inference_mode()
def probe_layers(model: Any, run: Run) -> Probe:
    """Runs three rows, and refuses a model whose layers a host couldn't serve exactly.

    Args:
        run: Takes tokens, positions, attention and logit rows; returns final states and logits.
    """
    name, config = type(model).__name__, model.config.get_text_config()
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        raise ValueError(f"{name} must be on one device, not on {', '.join(sorted(devices))}")
    rows = torch.arange(3, device=model.device)
    # The padding token's embedding is often all zeros, which would show nothing.
    tokens = torch.full_like(rows, vocab_size_of(model) // 2)

    def poison(module: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(-2, rows[::2], torch.nan)

    # The token thrice at position 1; and then between two NaNs, at the model's own positions.
    probe, among_nans = Probe(), Probe()
    try:
        hidden, logits = run(tokens, torch.ones_like(rows), probe, rows[:1])
        with model.get_input_embeddings().register_forward_hook(poison):
            poisoned = model(input_ids=tokens[None], use_cache=False, attn_metadata=among_nans)
    except (TypeError, AttributeError, KeyError, IndexError) as error:
        raise ValueError(f"{name} can't run over packed rows, as Forerun needs: {error}") from error
    if hidden.shape[:-1] != (3,) or logits.shape[:-1] != (1,):
        raise ValueError(f"{name} doesn't give one state per row, and logits for chosen rows alone")
    _check_layers(probe, config, name)
    if poisoned.logits[0, 1].isnan().any() and not logits.isnan().any():
        scale = "an activation scale that rows share, " if is_quantised(model) else ""
        raise ValueError(
            f"{name} passes information between tokens outside its attention, through {scale}a "
            "convolution or a recurrence that isn't supported"
        )
    if probe.first_inputs is not None and among_nans.first_inputs is not None:
        expected = among_nans.first_inputs[1]
        tolerance = max(4 * torch.finfo(model.dtype).eps, 1e-4) * expected.abs().max()
        if (probe.first_inputs - expected).abs().max() > tolerance:
            raise ValueError(f"{name} doesn't place a row by `position_ids` that count from 0")
    return probe


def _check_layers(probe: Probe, config: Any, name: str) -> None:
    layer_types = _layer_types(config)
    attending = [
        i for i, kind in enumerate(layer_types) if kind in ATTENTION_LAYERS + SPARSE_LAYERS
    ]
    if [layer for layer, _ in probe.kinds] != attending:
        raise ValueError(f"{name} doesn't attend exactly once in each layer, as Forerun needs")
    for layer, kind in probe.kinds:
        if not kind.causal:
            raise ValueError(f"{name} has bidirectional attention, which isn't supported")
        # transformers' masks take the window from the config, whatever the layer hands on.
        slides = layer_types[layer] in ("sliding_attention", *COMPRESSED_LAYERS)
        window = getattr(config, "sliding_window", None) if slides else None
        if kind.window != window:
            raise ValueError(
                f"{name} has a sliding window of {window} in layer {layer}, but tells attention "
                f"back ends {kind.window}"
            )


def _layer_types(config: Any) -> list[str]:
    if layer_types := getattr(config, "layer_types", None):
        return list(layer_types)
    # As transformers' masks choose. MiMo-V2-Flash has a chunk size too, which no layer uses.
    kind = (
        "chunked_attention" if getattr(config, "attention_chunk_size", None) else "full_attention"
    )
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else kind
    return [kind] * getattr(config, "num_hidden_layers", 0)
