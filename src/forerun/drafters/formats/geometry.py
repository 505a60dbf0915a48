"""The keys of a published config that shape a drafter's Llama or Qwen3 layers."""

from collections.abc import Mapping
from typing import Any

_REQUIRED = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
# The frequencies of the others change with the longest row of a pass.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def layer_options(keys: Mapping[str, Any], max_positions: int, source: str) -> dict[str, Any]:
    """`LayerSpec.options`, with transformers' value for each key that `keys` lack.

    Args:
        max_positions: The target's. A drafter's own is often only the length it was trained on.
    """
    options = {key: keys[key] for key in _REQUIRED}
    width, heads = keys["hidden_size"], keys["num_attention_heads"]
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": 128 if keys.get("model_type") == "qwen3" else width // heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
    }
    options |= {key: keys.get(key) or default for key, default in defaults.items()}
    if (value_size := keys.get("v_head_dim")) not in (None, options["head_dim"]):
        raise ValueError(f"{source} has v_head_dim={value_size}, which isn't supported")
    rope = _rope_parameters(keys, source)
    return options | {"max_position_embeddings": max_positions, "rope_parameters": rope}


def _rope_parameters(keys: Mapping[str, Any], source: str) -> dict[str, Any]:
    given = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    # Where each type of layer has its own, speculators takes this one's for all.
    given = given.get("sliding_attention", given)
    kind = given.get("rope_type") or given.get("type") or "default"
    # Text has the same position along each axis of a multimodal rotation.
    kind = "default" if kind == "mrope" else kind
    if kind not in _ROPE_TYPES:
        raise ValueError(
            f"{source} has rope_type {kind!r}, and a drafter can have only {', '.join(_ROPE_TYPES)}"
        )
    if (part := given.get("partial_rotary_factor") or keys.get("partial_rotary_factor") or 1) != 1:
        raise ValueError(
            f"{source} has partial_rotary_factor={part}, which isn't supported. The trainers "
            "ignore that key: if the drafter was trained to rotate whole heads, remove it"
        )
    rope = {"rope_theta": keys.get("rope_theta") or 1e4}
    if kind in ("llama3", "yarn") and "original_max_position_embeddings" not in given:
        rope["original_max_position_embeddings"] = keys["max_position_embeddings"]
    rope |= {key: value for key, value in given.items() if not key.startswith(("mrope", "type"))}
    return rope | {"rope_type": kind}
