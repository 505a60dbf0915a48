"""Speculation for transformers' `generate`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from forerun.checkpoints.target import Target
from forerun.config import DecodingConfig
from forerun.engine import LLM, Generation, memory
from forerun.integrations.hf_call import generate_arguments, hand_tokenizer_back
from forerun.integrations.hf_options import Sampling, prompt_mask, refuse_unsupported
from forerun.models.internals import forward_hooks
from forerun.models.loaded import weights_digest

# The engine stays between calls, while the caller goes on using the GPU, perhaps to train.
GPU_MEMORY_FRACTION = 0.2
_TARGET_OPTIONS = ("dtype", "device", "tensor_parallel", "revision", "cache_dir")


@dataclass
class _Setup:
    lock: Lock = field(default_factory=Lock)
    settings: Any = None
    digest: int | None = None
    llm: LLM | None = None


# Callers write `hf_generate(config)` afresh in each call, so the engine has to follow the model.
_SETUPS: WeakKeyDictionary[PreTrainedModel, _Setup] = WeakKeyDictionary()


def hf_generate(config: DecodingConfig | None, **llm_options: Any) -> Callable[..., Any]:
    """What to pass as `model.generate(..., custom_generate=)`.

    It answers as the model would at that moment. Calls from several threads share batches.

    Args:
        llm_options: Keywords for `LLM`.
    """
    return _Loop(config, llm_options)


class _Loop:
    def __init__(self, config: DecodingConfig | None, llm_options: dict[str, Any]) -> None:
        self._config, self._llm_options = config, llm_options

    @property
    def __signature__(self) -> inspect.Signature:
        hand_tokenizer_back()
        return inspect.signature(self.__call__)

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        tokenizer: Any = None,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        arguments = generate_arguments(model)
        streamer = arguments["streamer"] if streamer is None else streamer
        refuse_unsupported(generation_config, arguments, model_kwargs)
        mask = prompt_mask(input_ids, model_kwargs)
        sampling = Sampling(logits_processor, generation_config.do_sample, mask)
        llm = _engine(model, self._config, self._llm_options)
        rows = _Rows(llm, input_ids, mask, sampling, stopping_criteria)
        try:
            sequences = rows.decode(_pad_token(generation_config), streamer)
        finally:
            rows.abort()
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences)  # type: ignore[arg-type]
        return sequences


class _Rows:
    """One call's batch. The stopping criteria alone say where a row ends."""

    def __init__(
        self, llm: LLM, input_ids: Tensor, mask: Tensor, sampling: Sampling, criteria: Any
    ) -> None:
        self._llm, self._sampling, self._criteria = llm, sampling, criteria
        self._sequences = input_ids
        self._tokens = [row[kept].tolist() for row, kept in zip(input_ids, mask, strict=True)]
        self._ends = [each.eos_token_id for each in criteria if hasattr(each, "eos_token_id")]
        self._results: dict[int, Generation] = {}

    def decode(self, pad: int | None, streamer: Any) -> Tensor:
        """Adds a column at a time, so the criteria and the streamer see what they usually do."""
        running = [True] * len(self._tokens)
        for row in range(len(running)):
            self._submit(row)
        while any(running):
            column = []
            for row, is_running in enumerate(running):
                # With no end token, `generate` lets a stopped row run on in place of padding it.
                if is_running or pad is None or not self._ends:
                    column.append(self._next_token(row))
                else:
                    self._llm.driver.abort([self._results[row]], wait=False)
                    column.append(pad)
            new = self._sequences.new_tensor(column)[:, None]
            self._sequences = torch.cat([self._sequences, new], dim=1)
            if streamer is not None:
                streamer.put(torch.tensor(column))
            stopped = self._criteria(self._sequences, None).tolist()
            running = [was and not now for was, now in zip(running, stopped, strict=True)]
        if streamer is not None:
            streamer.end()
        return self._sequences

    def abort(self) -> None:
        self._llm.driver.abort(self._results.values(), wait=False)

    def _submit(self, row: int) -> None:
        end_tokens = [
            token for each in self._ends for token in torch.as_tensor(each).view(-1).tolist()
        ]
        length, max_length = self._sequences.shape[1], self._criteria.max_length
        params = self._sampling.params(length, max_length, end_tokens)
        self._results[row] = self._llm.submit(self._tokens[row], params)

    def _next_token(self, row: int) -> int:
        result, tokens = self._results[row], self._tokens[row]
        index = len(tokens) - len(result.prompt_token_ids)
        if len(result.token_ids) <= index:
            self._llm.driver.run_until(
                lambda: result.finish_reason is not None or len(result.token_ids) > index
            )
        if len(result.token_ids) > index:
            tokens.append(result.token_ids[index])
            return tokens[-1]
        if result.error is not None:
            raise ValueError(result.error)
        if len(tokens) >= self._llm.max_seq_len:
            raise ValueError(f"the output passes max_seq_len={self._llm.max_seq_len}")
        # The request has ended, but the caller's own criteria let the row go on.
        self._submit(row)
        return self._next_token(row)


def _pad_token(config: GenerationConfig) -> int | None:
    given = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    return None if given is None else int(torch.as_tensor(given).view(-1)[0])


def _engine(model: PreTrainedModel, config: DecodingConfig | None, options: dict[str, Any]) -> LLM:
    """The model's engine, which is made again if more than the values of its weights has changed.

    Nothing records a write through `.data`. On a CPU, where a packed copy doubles the speed, every
    weight is hashed, which costs about one step. On a GPU, the engine runs on the model's own
    tensors, and by default keeps nothing from them that decides a token.
    """
    setup = _SETUPS.setdefault(model, _Setup())
    with setup.lock:
        digest = weights_digest(model) if model.device.type == "cpu" else None
        if setup.settings != (config, options) or _has_changed(setup.llm):
            setup.llm = None  # its cache's memory goes to the next
            setup.llm = _new_engine(model, config, options)
        else:
            llm: Any = setup.llm
            if digest != setup.digest or (digest is None and not llm.target.origin.is_shared):
                llm.update_weights()
            elif options.get("prefix_caching"):
                llm.driver.between_steps(llm.core.restart)
        setup.settings, setup.digest = (config, options), digest
        assert setup.llm is not None
        return setup.llm


def _has_changed(llm: LLM | None) -> bool:
    return llm is None or llm.target.origin is None or llm.target.origin.change() is not None


def _new_engine(
    model: PreTrainedModel, config: DecodingConfig | None, options: dict[str, Any]
) -> LLM:
    # A hook's own state, which nothing shows, would be in the cached keys and values.
    options = {"prefix_caching": False} | options
    for_target = {name: options.pop(name) for name in _TARGET_OPTIONS if name in options}
    target = Target(model, **for_target)
    if any(map(forward_hooks, model.modules())):
        options.setdefault("cuda_graphs", False)  # a replay would call no hook
    if memory.has_own_memory(target.device) and options.get("kv_cache_tokens") is None:
        options.setdefault("free_gpu_memory_fraction", GPU_MEMORY_FRACTION)
    return LLM(target, config, **options)
