"""vLLM's and TensorRT-LLM's speculative options, under our names.

Each of their keys that we lack is translated, or dropped because it can't change the output, or
refused by name: here if only some of its values mean what we do, else by the config class.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter

_VLLM_METHODS = {
    "mtp": "MTP",
    "dspark": "DSpark",
    "dflash": "DFlash",
    "eagle3": "Eagle3",
    "draft_model": "DraftTarget",
    "ngram": "NGram",
    "ngram_gpu": "NGram",
    "[ngram]": "NGram",
}
_VLLM_NAMES = {
    "num_speculative_tokens": "max_draft_len",
    "model": "speculative_model",
    "prompt_lookup_max": "max_matching_ngram_size",
    "disable_by_batch_size": "max_concurrency",
    "enable_adaptive_verification": "adaptive_draft_len",
}
_VLLM_CHOICES: dict[str, dict[str, dict[str, bool]]] = {
    "draft_sample_method": {"greedy": {}, "probabilistic": {"use_rejection_sampling": True}},
    "rejection_sample_method": {
        "standard": {},
        "strict": {},
        "probabilistic": {"use_rejection_sampling": True},
        "block": {"use_block_verification": True},
    },
}
_VLLM_DROPPED = {
    # How their engine runs the drafter.
    *("attention_backend", "moe_backend", "kv_cache_dtype", "enforce_eager", "max_model_len"),
    *("draft_tensor_parallel_size", "disable_padded_drafter_batch", "use_local_argmax_reduction"),
    # We always fall back to shorter matches, and the scheduler learns what those are worth.
    "prompt_lookup_min",
    # A checkpoint that drafts in parallel says so itself.
    "parallel_drafting",
}

_TENSORRT_LLM_DROPPED = {
    # How their engine runs the drafter.
    *("attention_backend", "moe_backend", "context_kv_dtype", "context_kv_only"),
    *("eagle3_one_model", "mtp_eagle_one_model"),
    # These unlock sampling options, all of which always work here.
    *("allow_advanced_sampling", "enable_penalty"),
    # These stop drafting where it doesn't pay, which the scheduler does.
    *("acceptance_window", "acceptance_length_threshold"),
    *("acceptance_rate_window_size", "acceptance_rate_threshold"),
    # These choose among equally long n-gram matches.
    *("is_keep_all", "is_use_oldest"),
}
# Any other value makes their engine ignore some sampling options, or the drafter's weights.
_TENSORRT_LLM_ONLY = {"advanced_sampling_mode": "full", "load_format": "auto"}

_RANGES = TypeAdapter(list[tuple[PositiveInt, PositiveInt, NonNegativeInt]])


def from_vllm(options: Mapping[str, Any]) -> dict[str, Any]:
    """Translates vLLM's `speculative_config`. Any other mapping is left as it is."""
    if "decoding_type" in options or not options.keys() & {"method", "num_speculative_tokens"}:
        return dict(options)
    theirs = {key: value for key, value in options.items() if value is not None}
    if theirs.get("model") in ("ngram", "[ngram]", "ngram_gpu"):
        theirs.setdefault("method", theirs.pop("model"))
    method = theirs.pop("method", "draft_model" if "model" in theirs else None)
    if isinstance(method, str) and method.endswith("_mtp"):  # such as deepseek_mtp
        method = "mtp"
    ours: dict[str, Any] = {"decoding_type": _choose("method", method, _VLLM_METHODS)}
    for key, value in theirs.items():
        if key in _VLLM_CHOICES:
            ours |= _choose(key, value, _VLLM_CHOICES[key])
        elif key == "num_speculative_tokens_per_batch_size":
            ours["draft_len_schedule"] = _schedule(value, theirs.get("num_speculative_tokens"))
        elif _VLLM_NAMES.get(key) in theirs:
            raise ValueError(f"set {key} or {_VLLM_NAMES[key]}, not both")
        elif key not in _VLLM_DROPPED:
            ours[_VLLM_NAMES.get(key, key)] = value
    return ours


def from_tensorrt_llm(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our names are TensorRT-LLM's, so this only takes out the keys that we have no use for."""
    if options.get("decoding_type") not in (*_VLLM_METHODS.values(), "Eagle"):
        return dict(options)  # a user's config may give these names a meaning of its own
    ours = {key: value for key, value in options.items() if key not in _TENSORRT_LLM_DROPPED}
    for key, only in _TENSORRT_LLM_ONLY.items():
        _choose(key, ours.pop(key, None) or only, {only: None})
    if ours["decoding_type"] == "Eagle":  # their former name for it
        ours["decoding_type"] = "Eagle3"
    # There, this must repeat max_draft_len.
    block_size = ours.pop("block_size", None)
    if block_size is not None and ours.setdefault("max_draft_len", block_size) != block_size:
        raise ValueError("block_size comes from the checkpoint: set only max_draft_len")
    return ours


def _choose(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{key} is {value!r}, and Forerun has only {', '.join(choices)}")
    return choices[value]


def _schedule(ranges: Any, longest: Any) -> dict[int, int]:
    """In vLLM a range's length holds until the next range begins, and the last one's for ever."""
    try:
        firsts, _, lengths = zip(*sorted(_RANGES.validate_python(ranges)), strict=True)
    except ValueError:
        raise ValueError(
            "num_speculative_tokens_per_batch_size is a list of [first, last, draft length]"
        ) from None
    lasts = [first - 1 for first in firsts[1:]] + [2**31 - 1]
    return {
        last: min(length, longest) if isinstance(longest, int) else length
        for last, length in zip(lasts, lengths, strict=True)
    }
