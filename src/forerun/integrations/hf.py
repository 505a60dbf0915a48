"""Speculation for transformers' `generate`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from forerun.config import DecodingConfig, SamplingParams
from forerun.engine import LLM, Generation, memory

# The engine stays between calls, while the caller goes on using the GPU, perhaps to train.
GPU_MEMORY_FRACTION = 0.2

_HONOURED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"),
    *("num_return_sequences", "return_dict_in_generate"),
    # These change no token.
    *("use_cache", "cache_implementation", "disable_compile", "transformers_version"),
}
_MODEL_INPUTS = {
    *("attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache_position"),
    *("past_key_values", "cache", "cache_params"),
}


class _Setup(NamedTuple):
    made_from: tuple[Any, ...]
    llm: LLM


# Callers write `hf_generate(config)` afresh in each call, so the engine has to follow the model.
_SETUPS: WeakKeyDictionary[PreTrainedModel, _Setup] = WeakKeyDictionary()


def hf_generate(config: DecodingConfig | None, **llm_options: Any) -> Callable[..., Any]:
    """What to pass as `model.generate(..., custom_generate=)`.

    A model keeps its engine for as long as it lives, unless its weights or the config change.

    Args:
        llm_options: Keywords for `LLM`.
    """

    def speculate(
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        # `generate` hands a custom loop no streamer, and drops some other arguments unremarked.
        arguments = inspect.stack(context=0)[1].frame.f_locals
        _refuse_the_rest(generation_config, arguments, model_kwargs)
        mask = model_kwargs.get("attention_mask")
        rows = input_ids if mask is None else map(torch.masked_select, input_ids, mask.bool())
        prompts = [row.tolist() for row in rows]
        llm = _engine(model, config, llm_options)
        results: list[Generation] = []
        try:
            for prompt in prompts:
                results.append(llm.submit(prompt, _params(generation_config, input_ids.shape[1])))
            # With no end token, `generate` lets a stopped row run on in place of padding it.
            pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
            pad = generation_config._pad_token_tensor if pads else None
            streamer = arguments.get("streamer")
            sequences = _decode(llm, results, input_ids, pad, stopping_criteria, streamer)
        finally:
            for result in results:
                llm.abort(result)
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences)  # type: ignore[arg-type]
        return sequences

    return speculate


def _decode(
    llm: LLM,
    results: Sequence[Generation],
    sequences: Tensor,
    pad: Tensor | None,
    stopping_criteria: Any,
    streamer: Any,
) -> Tensor:
    """Adds a column at a time, so that the criteria and the streamer see what they usually do."""
    running = [True] * len(results)
    index = 0
    while any(running):
        column = []
        for result, is_running in zip(results, running, strict=True):
            if not is_running and pad is not None:
                llm.abort(result)
                column.append(int(pad))
                continue
            while len(result.token_ids) <= index and result.finish_reason is None:
                llm.step()
            if len(result.token_ids) <= index:
                raise ValueError(result.error or f"the output passes max_seq_len={llm.max_seq_len}")
            column.append(result.token_ids[index])
        sequences = torch.cat([sequences, sequences.new_tensor(column)[:, None]], dim=1)
        if streamer is not None:
            streamer.put(torch.tensor(column))
        stopped = stopping_criteria(sequences, None).tolist()
        running = [was and not now for was, now in zip(running, stopped, strict=True)]
        index += 1
    if streamer is not None:
        streamer.end()
    return sequences


def _params(config: Any, padded_length: int) -> SamplingParams:
    eos = config._eos_token_tensor
    max_tokens = config.max_length - padded_length
    sampling = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    options: dict[str, Any] = sampling if config.do_sample else {"temperature": 0}
    options["repetition_penalty"] = config.repetition_penalty
    return SamplingParams(
        **{name: value for name, value in options.items() if value is not None},
        # From torch's generator, so that `torch.manual_seed` repeats a run as it usually does.
        seed=int(torch.randint(2**62, ())) if config.do_sample else 0,
        max_tokens=max_tokens,
        min_tokens=min(max((config.min_length or 0) - padded_length, 0), max_tokens),
        stop_token_ids=() if eos is None else eos.tolist(),
        ignore_eos=True,
        logit_bias=dict.fromkeys(config.suppress_tokens or (), -1e30),
    )


def _refuse_the_rest(config: Any, arguments: dict[str, Any], model_kwargs: dict[str, Any]) -> None:
    defaults = config._get_default_generation_params()
    refused = [
        name
        for name, value in vars(config).items()
        if not name.startswith("_")
        and name not in _HONOURED
        and value is not None
        and value != defaults.get(name, False)
    ]
    refused += [
        name
        for name in (
            "logits_processor",
            "prefix_allowed_tokens_fn",
            "assistant_model",
            "synced_gpus",
        )
        if arguments.get(name)
    ]
    # `generate` makes a cache and positions itself. The caller's own would be ignored.
    given = arguments.get("kwargs", {})
    refused += [
        name for name in ("past_key_values", "cache", "position_ids") if given.get(name) is not None
    ]
    refused += [
        name
        for name, value in model_kwargs.items()
        if value is not None and name not in _MODEL_INPUTS
    ]
    if refused:
        raise ValueError(f"forerun.hf_generate doesn't support {', '.join(refused)}")


def _engine(model: PreTrainedModel, config: DecodingConfig | None, options: dict[str, Any]) -> LLM:
    weights = [weight for weight in model.parameters() if weight.numel()]
    # Some values too, since a write through `.data` leaves the version as it was.
    samples = torch.cat([w.detach().flatten()[:: w.numel() // 4 + 1].double() for w in weights])
    versions = [(w.data_ptr(), None if w.is_inference() else w._version) for w in weights]
    made_from = (config, options, versions, samples.view(torch.long).tolist())
    if model not in _SETUPS or _SETUPS[model].made_from != made_from:
        _SETUPS.pop(model, None)
        if memory.has_own_memory(torch.device(options.get("device") or model.device)) and (
            options.get("kv_cache_tokens") is None
        ):
            options = {"free_gpu_memory_fraction": GPU_MEMORY_FRACTION} | options
        _SETUPS[model] = _Setup(made_from, LLM(model, config, **options))
    return _SETUPS[model].llm
