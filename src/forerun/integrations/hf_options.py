"""What a call to transformers' `generate` asks for, in the engine's terms. The rest is refused."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from forerun.config import SamplingParams
from forerun.models.internals import generation_defaults

_HONOURED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "stop_strings"),
    *("num_return_sequences", "return_dict_in_generate"),
    # These change no token.
    *("use_cache", "cache_implementation", "disable_compile", "transformers_version"),
}
_WITHOUT_EFFECT = {"guidance_scale": 1, "penalty_alpha": 0}
_CACHES = ("past_key_values", "cache", "cache_params")
_MODEL_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache_position"}
# In the order in which the verifier applies them, after the penalty and the bans.
_WARPERS = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


def refuse_unsupported(
    config: GenerationConfig, arguments: Mapping[str, Any], model_kwargs: Mapping[str, Any]
) -> None:
    """Checks all but the logits processors.

    Args:
        arguments: `generate`'s own.
        model_kwargs: What it would pass to the model.
    """
    defaults = generation_defaults() | _WITHOUT_EFFECT
    refused = [
        name
        for name, value in vars(config).items()
        if not name.startswith("_")
        and name not in _HONOURED
        and value is not None
        and value is not False
        and value != defaults.get(name)
    ]
    if config.cache_implementation == "quantized":
        refused.append("a quantized cache_implementation")
    refused += [
        name
        for name in ("prefix_allowed_tokens_fn", "assistant_model", "synced_gpus")
        if arguments[name] not in (None, False)
    ]
    # `generate` makes an empty cache itself. The caller's own would be neither read nor filled.
    refused += [name for name in _CACHES if arguments["kwargs"].get(name) is not None]
    refused += [
        name
        for name, value in model_kwargs.items()
        if value is not None and name not in _MODEL_INPUTS and name not in _CACHES
    ]
    if refused:
        raise _refusal(", ".join(refused))


def prompt_mask(input_ids: Tensor, model_kwargs: Mapping[str, Any]) -> Tensor:
    """Which of the tokens [B, T] aren't padding."""
    given = model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if given is None else given.to(input_ids.device)
    if mask.shape != input_ids.shape:
        raise _refusal(
            f"an attention_mask of {list(mask.shape)} for {list(input_ids.shape)} tokens"
        )
    mask = mask.bool()
    if not mask[:, -1:].all():
        raise _refusal("padding on the right, where `generate` continues from the padding")
    positions = model_kwargs.get("position_ids")
    if positions is not None and (
        positions.shape[-1] != mask.shape[1]
        or ((positions.to(mask.device) != mask.cumsum(1) - 1) & mask).any()
    ):
        raise _refusal("position_ids that don't count a row's tokens from 0")
    return mask


class Sampling:
    """The logits processors that the loop was handed, whoever made them.

    Args:
        mask: [B, T], as `prompt_mask` gives it.
    """

    def __init__(self, processors: Any, do_sample: bool | None, mask: Tensor) -> None:
        self._options: dict[str, Any] = {}
        self._min_length, self._held_back = 0, set[int]()
        self._do_sample, self._mask = do_sample, mask
        stage = 0
        for processor in processors:
            kind = type(processor)
            previous, stage = stage, 1 + [*_WARPERS].index(kind) if kind in _WARPERS else 0
            is_in_order = stage > previous or stage == previous == 0
            if not (is_in_order and self._take(processor)):
                raise _refusal(f"this logits_processor, or its place in the list: {kind.__name__}")

    def params(self, length: int, max_length: int | None, end_tokens: list[int]) -> SamplingParams:
        """For a row that has `length` tokens, padding included."""
        max_tokens = None if max_length is None else max(max_length - length, 1)
        min_tokens = min(max(self._min_length - length, 0), max_tokens or self._min_length)
        options: dict[str, Any] = self._options | ({} if self._do_sample else {"temperature": 0})
        return SamplingParams(
            **options,
            # From torch's generator, so that `torch.manual_seed` repeats a run as it usually does.
            seed=int(torch.randint(2**62, ())) if self._do_sample else 0,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            stop_token_ids=tuple(self._held_back if min_tokens else end_tokens),
            ignore_eos=True,
        )

    def _take(self, processor: Any) -> bool:
        """Notes what a processor does, if the verifier can do just that."""
        kind, options = type(processor), self._options
        if kind in _WARPERS:
            options[_WARPERS[kind]] = getattr(processor, _WARPERS[kind])
            return kind is TemperatureLogitsWarper or (
                processor.min_tokens_to_keep == 1 and processor.filter_value == -math.inf
            )
        if kind is RepetitionPenaltyLogitsProcessor and "repetition_penalty" not in options:
            options["repetition_penalty"] = processor.penalty
            ignored, padding = processor.prompt_ignore_length, self._mask.int().argmax(1).cpu()
            return ignored is None or bool((torch.as_tensor(ignored).cpu() == padding).all())
        if kind is SuppressTokensLogitsProcessor:
            banned = dict.fromkeys(processor.suppress_tokens.tolist(), -1e30)
            options["logit_bias"] = options.get("logit_bias", {}) | banned
            return True
        if kind is MinLengthLogitsProcessor:
            length = processor.min_length
        elif kind is MinNewTokensLengthLogitsProcessor:
            length = processor.prompt_length_to_skip + processor.min_new_tokens
        else:
            return False
        earlier, self._held_back = self._held_back, set(processor.eos_token_id.tolist())
        self._min_length = max(self._min_length, length)
        return earlier in (set(), self._held_back)


def _refusal(what: str) -> ValueError:
    return ValueError(f"forerun.hf_generate doesn't support {what}")
