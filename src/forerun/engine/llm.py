"""`LLM`: the engine's public face."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from forerun.checkpoints.drafter import load_speculation
from forerun.checkpoints.pretrained import load_tokenizer
from forerun.checkpoints.target import ModelSource, Target
from forerun.checkpoints.updates import WeightWatch, update_weights
from forerun.config import DecodingConfig, NGramDecodingConfig, SamplingParams, load_decoding_config
from forerun.engine import memory
from forerun.engine.chat import (
    Conversation,
    check_template_options,
    encode_conversation,
    split_conversations,
)
from forerun.engine.constraints import TokenMask
from forerun.engine.core import EngineCore
from forerun.engine.driver import Driver, default_modes
from forerun.engine.intake import Intake
from forerun.engine.prompts import Prompt, encode_text, single_prompt, split_prompts
from forerun.engine.results import Generation, StreamUpdate
from forerun.engine.streaming import stream_updates
from forerun.engine.watching import watch_steps
from forerun.host import RequestUpdate
from forerun.workers import SpecWorkerBase

DEFAULT_MAX_SEQ_LEN = 32_768
GPU_CHUNK_SIZE, CPU_CHUNK_SIZE = 2048, 512


class LLM:
    """Generates with a transformers model, speculatively or plainly.

    Any number of threads may call it, and their requests share batches.

    Args:
        model: A hub id, a folder, or a loaded model, which is left as it is. PEFT or
            `torch.compile` may have wrapped it.
        speculative_config: How to speculate, as a config or a dict; or a worker of your own. None
            decodes plainly.
        draft_model: What the worker drafts with, in place of loading `speculative_model`.
        tokenizer: One, or its name. By default the model's, if it was given by name. Token ids need
            none.
        dtype, device: By default the checkpoint's dtype, on a GPU if there is one. A loaded model
            keeps its own.
        revision, cache_dir: As in `from_pretrained`. Beside a loaded model, they say where its MTP
            layers are.
        max_batch_size: How many requests run at once. The rest wait.
        max_seq_len: The limit on prompt plus output. By default the model's, up to 32,768, and up
            to what a cache that is sized from free memory holds.
        prefill_chunk_size: The most prompt tokens in one step: 2,048 on a GPU, or else 512.
        kv_cache_tokens: The size of the cache that all requests share. When it is full, the
            youngest request waits, and later prefills again. The default follows from
            the device's memory.
        free_gpu_memory_fraction: The share of the free memory, less a step's own needs, that such a
            cache takes. By default 0.9; or 0.5 for a loaded model, whose owner has other work.
        prefix_caching: Reuse the cache of prompts that begin alike. Hybrid models never do.
        cuda_graphs: Replay each decode step as one CUDA graph, and prepare the next meanwhile. By
            default on a GPU, with a warning if steps can't be captured; True raises then.
        tensor_parallel: Split the model over the ranks of a `torchrun` job. They must all make the
            same calls.
        forced_acceptance: For benchmarks only, as the text becomes meaningless: accept this many
            drafts per step on average, whatever they are.
    """

    def __init__(
        self,
        model: ModelSource | Target,
        speculative_config: DecodingConfig | Mapping[str, Any] | SpecWorkerBase | None = None,
        *,
        draft_model: Any = None,
        tokenizer: Any = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        cache_dir: str | PathLike[str] | None = None,
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        prefill_chunk_size: int | None = None,
        kv_cache_tokens: int | None = None,
        free_gpu_memory_fraction: float | None = None,
        prefix_caching: bool = True,
        cuda_graphs: bool | None = None,
        tensor_parallel: bool = False,
        forced_acceptance: float | None = None,
    ) -> None:
        _check_at_least(1, max_batch_size=max_batch_size, prefill_chunk_size=prefill_chunk_size)
        _check_at_least(2, max_seq_len=max_seq_len)
        _check_at_least(0, forced_acceptance=forced_acceptance)
        if isinstance(speculative_config, Mapping):
            speculative_config = load_decoding_config(speculative_config)
        if draft_model is not None and isinstance(speculative_config, NGramDecodingConfig | None):
            raise ValueError("draft_model needs a speculative_config that drafts with a model")
        if isinstance(model, Target):
            _check_agrees(model, dtype, device, tensor_parallel, revision, cache_dir)
            self.target = target = model
        else:
            with default_modes():
                self.target = target = Target(
                    model, dtype, device, tensor_parallel, revision=revision, cache_dir=cache_dir
                )
        is_loaded = not isinstance(model, str | PathLike)
        fraction = memory.cache_fraction(
            free_gpu_memory_fraction, kv_cache_tokens, target.device, is_loaded
        )
        self.max_seq_len = max_seq_len or min(target.max_positions, DEFAULT_MAX_SEQ_LEN)
        if self.max_seq_len > target.max_positions:
            raise ValueError(
                f"max_seq_len={max_seq_len} exceeds the model's {target.max_positions}"
            )
        _check_at_least(self.max_seq_len, kv_cache_tokens=kv_cache_tokens)
        if isinstance(tokenizer, str | PathLike):
            tokenizer = AutoTokenizer.from_pretrained(
                tokenizer, cache_dir=cache_dir, trust_remote_code=False
            )
        elif tokenizer is None and isinstance(model, str | PathLike):
            tokenizer = load_tokenizer(target.source)
        self.tokenizer = tokenizer
        default_chunk_size = GPU_CHUNK_SIZE if target.device.type == "cuda" else CPU_CHUNK_SIZE

        with default_modes():
            if isinstance(speculative_config, SpecWorkerBase):
                self.worker = speculative_config
            else:
                self.worker, draft_model = load_speculation(target, speculative_config, draft_model)
            self.draft_model = draft_model
            weights = WeightWatch(target, draft_model)
            self.core = EngineCore(
                target,
                self.worker,
                draft_model,
                max_batch_size=max_batch_size,
                max_seq_len=self.max_seq_len,
                min_seq_len=max_seq_len or min(self.max_seq_len, memory.MIN_DEFAULT_SEQ_LEN),
                prefill_chunk_size=prefill_chunk_size or default_chunk_size,
                kv_cache_tokens=kv_cache_tokens,
                fraction=fraction,
                prefix_caching=prefix_caching,
                cuda_graphs=cuda_graphs,
                forced_acceptance=forced_acceptance,
            )
        self.max_seq_len = self.core.max_seq_len
        self.driver = Driver(self.core, weights.catch_up)
        self._intake = Intake(target, tokenizer, self.core.table)

    @property
    def default_params(self) -> SamplingParams:
        """What a request without `SamplingParams` gets: the model's generation config."""
        return self._intake.default_params

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The tokens that end a request: the configs' and the tokenizer's."""
        return self._intake.eos_token_ids

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> list[Generation]:
        """Completes one prompt or several, under one `SamplingParams` or one each.

        The results are in the prompts' order, with each prompt's `n` samples side by side.
        """
        each_prompt = split_prompts(prompts)
        if isinstance(params, Sequence):
            each_params = [self._intake.checked(one) for one in params]
        else:
            each_params = [self._intake.checked(params)] * len(each_prompt)
        if len(each_params) != len(each_prompt):
            raise ValueError(f"{len(each_prompt)} prompts, but {len(each_params)} SamplingParams")
        requests = [
            request
            for prompt, its_params in zip(each_prompt, each_params, strict=True)
            for request in self._intake.requests(prompt, its_params, token_mask)
        ]
        results = [request.result for request in requests]
        try:
            self.driver.add(requests)
            # The last is the likeliest to be unfinished.
            self.driver.run_until(lambda: all(one.finish_reason for one in reversed(results)))
        finally:
            self.driver.abort(results, wait=False)
        return results

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        token_mask: TokenMask | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> list[Generation]:
        """Answers one list of `{"role": ..., "content": ...}` messages, or several.

        Args:
            chat_template_kwargs: Variables for the template, which needn't use them.
            template_options: `tools`, `chat_template`, `continue_final_message` or another keyword
                of `apply_chat_template`; or a variable that the template uses.
        """
        if template_options:
            check_template_options(self._intake.require_tokenizer("chat"), template_options)
        options = {**(chat_template_kwargs or {}), **template_options}
        prompts = [self.encode_chat(one, **options) for one in split_conversations(conversations)]
        return self.generate(prompts, params, token_mask=token_mask)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> Generator[StreamUpdate, None, None]:
        """Yields one prompt's output as it comes. Closing the iterator aborts the request."""
        params = self._intake.checked(params)
        requests = self._intake.requests(single_prompt(prompt), params, token_mask)
        return stream_updates(self.driver, requests)

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> Generation:
        """Queues a request, and returns its result, which each `step` then adds to."""
        params = self._intake.checked(params)
        if params.n > 1:
            raise ValueError(f"submit gives one result: call it for each of the n={params.n}")
        [request] = self._intake.requests(single_prompt(prompt), params, token_mask)
        try:
            self.driver.add([request])
            return request.result
        except BaseException:
            self.driver.abort([request.result], wait=False)
            raise

    def step(self) -> bool:
        """Runs one step, or waits for another thread's, and returns whether requests remain.

        If it raises, call it again.
        """
        self.driver.step()
        return self.driver.has_work

    def abort(self, generation: Generation) -> None:
        """Ends a request, if it hasn't ended. It keeps the tokens that it has."""
        self.driver.abort([generation], wait=True)

    def watch(
        self, watcher: Callable[[RequestUpdate], object], hidden_states: bool = False
    ) -> AbstractContextManager[None]:
        """Within the block, calls `watcher` for each request in each step, of any thread.

        An update's `request_id` is the request's `Generation`, which lacks its tokens as yet.

        Args:
            hidden_states: Whether updates carry the target's features.
        """
        return watch_steps(self.driver, self.core.speculator, watcher, hidden_states)

    def update_weights(
        self,
        target: Mapping[str, torch.Tensor] | None = None,
        drafter: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Replaces some or all weights in place, and drops what was computed from the old ones.

        Call it with nothing after changing a loaded model's weights yourself. Unfinished requests
        keep their tokens, and prefill them again. It waits for a step that another thread runs.
        Other engines on the same tensors follow at their next step.
        """

        def update() -> None:
            update_weights(self.target, self.draft_model, target or {}, drafter or {})
            self.core.restart()

        self.driver.between_steps(update)

    def encode_chat(self, messages: Conversation, **template_options: Any) -> list[int]:
        """The token ids of a conversation under the chat template, up to the model's turn."""
        tokenizer = self._intake.require_tokenizer("chat")
        return encode_conversation(tokenizer, messages, **template_options)

    def encode_question(self, text: str) -> list[int]:
        """One turn of the user's under the chat template, or the bare text if there is none."""
        if self._intake.require_tokenizer("a text prompt").chat_template is None:
            return encode_text(self.tokenizer, text)
        return self.encode_chat([{"role": "user", "content": text}])


def _check_agrees(
    target: Target,
    dtype: str | torch.dtype | None,
    device: str | torch.device | None,
    tensor_parallel: bool,
    revision: str | None,
    cache_dir: str | PathLike[str] | None,
) -> None:
    own = target.device
    agrees = {
        "dtype": dtype in (None, "auto", target.dtype, str(target.dtype).removeprefix("torch.")),
        "device": device is None or torch.device(device) in (own, torch.device(own.type)),
        "tensor_parallel": not tensor_parallel or target.ranks is not None,
        "revision": revision in (None, target.source.revision),
        "cache_dir": cache_dir is None or Path(cache_dir).expanduser() == target.source.cache_dir,
    }
    if names := [name for name, is_met in agrees.items() if not is_met]:
        raise ValueError(f"a Target is loaded already: give {' and '.join(names)} to Target")


def _check_at_least(minimum: int, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value >= minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")
