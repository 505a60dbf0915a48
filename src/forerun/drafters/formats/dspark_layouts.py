"""What the config of a published DSpark or DFlash checkpoint says, in each publisher's words."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.drafters.dspark import BlockShape
from forerun.drafters.formats.unknown import refuse
from forerun.drafters.formats.vocabulary import EMBEDDING, HEAD

Keys = Mapping[str, Any]

_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
_SPECULATORS_DEFAULTS: dict[str, Keys] = {
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        **{"conv_kernel_size": 2, "conv_group_size": 16},
        **{"selector_rank": 256, "selector_top_k": 16},
    },
    "dspark": {"markov_rank": 256, "enable_confidence_head": True},
}
# Every key of `dflash_config` that a publisher or vLLM reads.
_KNOWN = {
    *("block_size", "mask_token_id", "target_layer_ids", "projector_type", "sample_from_anchor"),
    *("causal", "use_swa", "swa_window_size", "attention_sink_bias", "attention_value_scale"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("markov_rank", "markov_head_type", "use_aux_hidden_state"),
    *("enable_confidence_head", "use_confidence_head", "confidence_head_with_markov"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    # These change only training, or only the drafts of architectures that we refuse.
    *("confidence_head_alpha", "attention_mode", "shift_label", "pure_draft_prefix_len"),
}


@dataclass(frozen=True)
class Layout:
    """What the layouts disagree about.

    Attributes:
        kind: "dspark", "dflash" or "dflash2".
        geometry: The keys of the layers.
        keys: The others, under the names that z-lab and DeepSpec give them. None is null.
        feature_layers: Zero-based, each meaning that layer's output.
        windows, causal: Of each layer.
        anchored: Whether a window counts back from the anchor, and not from each row.
        raw_embedding: Whether the target's embedding is read without Gemma's scale.
        own_tensors: Which of the embedding and the head must be in the file. Others may be.
    """

    kind: str
    geometry: Keys
    keys: Keys
    block: BlockShape
    feature_layers: list[int]
    windows: list[int | None]
    causal: list[bool]
    anchored: bool = False
    raw_embedding: bool = True
    own_tensors: tuple[str, ...] = ()


def read_layout(config: Keys, source: str) -> Layout:
    if "dspark_block_size" in config:
        raise ValueError(f"{source} embeds a DSpark, which is supported in DeepSeek-V4 alone")
    nested = _without_nulls(config.get("dflash_config") or {})
    keys = _without_nulls(config) | nested
    kind = _kind(keys, source)
    if unknown := ", ".join(sorted(nested.keys() - _KNOWN)):
        warnings.warn(f"{source} has {unknown} in dflash_config, which is ignored", stacklevel=2)
    if not (config.get("eagle_config") or {}).get(
        "use_aux_hidden_state", keys.get("use_aux_hidden_state", True)
    ):
        raise ValueError(f"{source} has use_aux_hidden_state=False, which isn't supported")
    if config.get("sample_from_anchor") not in (None, keys.get("sample_from_anchor")):
        raise ValueError(f"{source} has one sample_from_anchor in dflash_config, and one outside")
    if "speculators_model_type" in keys:
        return _speculators(kind, keys, source)
    return _flat(kind, keys, source)


def _kind(keys: Keys, source: str) -> str:
    if name := keys.get("speculators_model_type"):
        kinds = [name]
    else:
        kinds = [_ARCHITECTURES.get(each, each) for each in keys.get("architectures") or ["dflash"]]
        # ModelOpt names its gated and recurrent DSpark, and Domino, only here.
        kinds.append(keys.get("projector_type", "dflash"))
    for kind in kinds:
        if kind not in _SPECULATORS_DEFAULTS:
            refuse(source, kind)
    return next((kind for kind in kinds if kind != "dflash"), "dflash")


def _speculators(kind: str, given: Keys, source: str) -> Layout:
    """Absent keys take the defaults of speculators, which wrote the file."""
    keys = {"block_size": 8, **_SPECULATORS_DEFAULTS[kind], **given}
    geometry = {"model_type": "qwen3"} | _without_nulls(keys["transformer_layer_config"])
    windows = [_window(geometry) if slides else None for slides in _sliding(geometry, source)]
    is_causal = not keys.get("sliding_window_non_causal")
    return Layout(
        kind,
        geometry,
        keys,
        _block(kind, keys),
        [layer - 1 for layer in keys["aux_hidden_state_layer_ids"]],
        windows,
        [is_causal and window is not None for window in windows],
        anchored=True,
    )


def _flat(kind: str, given: Keys, source: str) -> Layout:
    """z-lab's layout, and the DeepSpec, SpecForge and ModelOpt ones, which differ in a few keys."""
    keys = {"block_size": 16, **given} if kind != "dspark" else dict(given)
    is_specforge = "DSparkDraftModel" in keys.get("architectures", ())
    has_confidence = keys.get("use_confidence_head", keys.get("confidence_head_alpha", 0) > 0)
    keys.setdefault("enable_confidence_head", has_confidence)
    keys.setdefault("confidence_head_with_markov", not is_specforge)

    sliding = _sliding(keys, source)
    causal = [bool(keys.get("is_causal", keys.get("causal", slides))) for slides in sliding]
    window = keys.get("swa_window_size", _window(keys))
    if keys.get("use_swa"):
        window = window or keys["sliding_window"]
        sliding = [True] * len(sliding)
    if any(sliding) and not all(causal) and window is not None and window < keys["block_size"]:
        raise ValueError(f"{source} has a sliding_window of {window}, less than its block_size")

    own_tensors: tuple[str, ...] = (HEAD,) if keys.get("has_own_lm_head") else ()
    if "dflash_config" not in keys and kind == "dspark":  # DeepSpec's
        own_tensors = EMBEDDING, HEAD
    return Layout(
        kind,
        keys,
        keys,
        _block(kind, keys),
        keys.get("target_layer_ids") or _spread_layers(keys),
        [window if slides else None for slides in sliding],
        causal,
        raw_embedding=is_specforge or "input_embedding_scale" in keys,
        own_tensors=own_tensors,
    )


def _block(kind: str, keys: Keys) -> BlockShape:
    # DeepSpec's DFlash checkpoints are DSpark ones of rank 0, and keep DSpark's alignment.
    anchor_predicts = bool(keys.get("sample_from_anchor", kind == "dspark"))
    return BlockShape(keys["block_size"], keys["mask_token_id"], anchor_predicts)


def _sliding(geometry: Keys, source: str) -> list[bool]:
    depth = geometry["num_hidden_layers"]
    if (kinds := geometry.get("layer_types")) is None:
        first = (
            geometry.get("max_window_layers", 28) if geometry.get("use_sliding_window") else depth
        )
        return [index >= first for index in range(depth)]
    if len(kinds) < depth or set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"{source} has layer_types {kinds}, not {depth} full or sliding layers")
    return [kind == "sliding_attention" for kind in kinds[:depth]]


def _window(geometry: Keys) -> int | None:
    if geometry.get("model_type", "qwen3") != "qwen3":
        return geometry.get("sliding_window")
    return geometry.get("sliding_window", 4096) if geometry.get("use_sliding_window") else None


def _spread_layers(keys: Keys) -> list[int]:
    """The layers that a drafter reads if it names none: one for each of its own."""
    if inputs := keys.get("eagle_aux_hidden_state_layer_ids"):
        return [layer - 1 for layer in inputs]
    depth, count = keys["num_target_layers"], keys["num_hidden_layers"]
    if count == 1:
        return [depth // 2]
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]


def _without_nulls(keys: Keys) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
