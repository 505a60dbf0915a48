"""`LLM`: the engine's public face."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoTokenizer

from forerun.checkpoints.drafter import load_speculation
from forerun.checkpoints.target import ModelSource, Target
from forerun.checkpoints.updates import update_weights
from forerun.config import DecodingConfig, SamplingParams
from forerun.engine import memory
from forerun.engine.core import EngineCore
from forerun.engine.driver import Driver, default_modes
from forerun.engine.request import Request, TokenMask
from forerun.engine.results import Generation, StreamUpdate
from forerun.engine.streaming import stream_updates
from forerun.engine.text import TextStream, Vocabulary
from forerun.workers import SpecWorkerBase

if TYPE_CHECKING:
    from forerun.engine.grammar import Grammars

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

DEFAULT_MAX_SEQ_LEN = 32_768


class LLM:
    """Generates with a transformers model, speculatively or plainly.

    Any number of threads may call it, and their requests share batches.

    Args:
        model: A hub id, a folder, or a loaded model, which is left as it is.
        speculative_config: How to speculate, or a worker of your own. None decodes plainly.
        draft_model: What the worker drafts with, in place of loading `speculative_model`.
        tokenizer: By default the model's, if it was given by name. Token ids need none.
        dtype, device: By default the checkpoint's dtype, on a GPU if there is one. A loaded model
            keeps its own.
        max_batch_size: How many requests run at once. The rest wait.
        max_seq_len: The limit on prompt plus output. By default the model's, up to 32,768, and up
            to what a cache that is sized from free memory holds.
        prefill_chunk_size: The most prompt tokens in one step.
        kv_cache_tokens: The size of the cache that all requests share. When it is full, the
            youngest request waits, and later prefills again. On a GPU, the default follows from
            the free memory.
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

    @default_modes()
    def __init__(
        self,
        model: ModelSource | Target,
        speculative_config: DecodingConfig | SpecWorkerBase | None = None,
        *,
        draft_model: Any = None,
        tokenizer: Any = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        prefill_chunk_size: int = 512,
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
        self.target = target = (
            model if isinstance(model, Target) else Target(model, dtype, device, tensor_parallel)
        )
        is_loaded = not isinstance(model, str | PathLike)
        fraction = memory.cache_fraction(
            free_gpu_memory_fraction, kv_cache_tokens, target.device, is_loaded
        )
        self.tokenizer = tokenizer
        self.max_seq_len = max_seq_len or min(target.max_positions, DEFAULT_MAX_SEQ_LEN)
        if self.max_seq_len > target.max_positions:
            raise ValueError(
                f"max_seq_len={max_seq_len} exceeds the model's {target.max_positions}"
            )
        _check_at_least(self.max_seq_len, kv_cache_tokens=kv_cache_tokens)
        if tokenizer is None and isinstance(model, str | PathLike):
            self.tokenizer = load_tokenizer(model)

        if isinstance(speculative_config, SpecWorkerBase):
            self.worker = speculative_config
        else:
            self.worker, draft_model = load_speculation(target, speculative_config, draft_model)
        self.draft_model = draft_model
        self.core = EngineCore(
            target,
            self.worker,
            draft_model,
            max_batch_size=max_batch_size,
            max_seq_len=self.max_seq_len,
            min_seq_len=max_seq_len or min(self.max_seq_len, memory.MIN_DEFAULT_SEQ_LEN),
            prefill_chunk_size=prefill_chunk_size,
            kv_cache_tokens=kv_cache_tokens,
            fraction=fraction,
            prefix_caching=prefix_caching,
            cuda_graphs=cuda_graphs,
            forced_acceptance=forced_acceptance,
        )
        self.max_seq_len = self.core.max_seq_len
        self.driver = Driver(self.core)
        self._vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> list[Generation]:
        """Completes texts or token-id lists, under one `SamplingParams` or one each."""
        is_single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
        each_prompt: Sequence[Any] = [prompts] if is_single else prompts
        each_params = params if isinstance(params, Sequence) else [params] * len(each_prompt)
        if len(each_params) != len(each_prompt):
            raise ValueError(f"{len(each_prompt)} prompts, but {len(each_params)} SamplingParams")
        requests = [
            self._request(*one, token_mask) for one in zip(each_prompt, each_params, strict=True)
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
        conversations: Conversation | Sequence[Conversation],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> list[Generation]:
        """Answers one list of `{"role": ..., "content": ...}` messages, or several."""
        is_single = len(conversations) > 0 and isinstance(conversations[0], Mapping)
        each: Sequence[Any] = [conversations] if is_single else conversations
        return self.generate([self.encode_chat(one) for one in each], params, token_mask=token_mask)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> Iterator[StreamUpdate]:
        """Yields one request's output as it comes. Closing the iterator aborts the request."""
        return stream_updates(self.driver, [self._request(prompt, params, token_mask)])

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        token_mask: TokenMask | None = None,
    ) -> Generation:
        """Queues a request, and returns its result, which each `step` then adds to."""
        request = self._request(prompt, params, token_mask)
        try:
            self.driver.add([request])
            return request.result
        except BaseException:
            self.driver.abort([request.result], wait=False)
            raise

    def _request(
        self, prompt: Prompt, params: SamplingParams | None, token_mask: TokenMask | None
    ) -> Request:
        params = params or SamplingParams()
        tokens = self._encode(prompt)
        self.core.table.check(tokens, params)
        if params.stop:
            self._require_tokenizer("a stop string")
        eos_tokens = () if params.ignore_eos else self.target.eos_token_ids
        if params.json_schema is not None:
            if token_mask is not None:
                raise ValueError("a request can have a json_schema or a token_mask, not both")
            token_mask = self._grammars.json_mask(params.json_schema)
            eos_tokens += self._grammars.end_tokens
        room = self.max_seq_len - len(tokens)
        return Request(
            result=Generation(tokens, logprobs=None if params.logprobs is None else []),
            tokens=tokens[:],
            params=self.core.table.seeded(params),
            stop_tokens=frozenset(params.stop_token_ids + eos_tokens),
            max_tokens=min(params.max_tokens or room, room),
            text=None
            if self._vocabulary is None
            else TextStream(self._vocabulary, tokens, params.stop),
            token_mask=token_mask,
        )

    def step(self) -> bool:
        """Runs one step, and returns whether requests remain. If it raises, call it again."""
        self.driver.step()
        return self.driver.has_work

    def abort(self, generation: Generation) -> None:
        """Ends a request, if it hasn't ended. It keeps the tokens that it has."""
        self.driver.abort([generation], wait=True)

    def update_weights(
        self,
        target: Mapping[str, torch.Tensor] | None = None,
        drafter: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Replaces some or all weights in place, and drops what was computed from the old ones.

        Call it with nothing after changing a loaded model's weights yourself. Unfinished requests
        keep their tokens, and prefill them again.
        """

        def update() -> None:
            update_weights(self.target, self.draft_model, target or {}, drafter or {})
            self.core.restart()

        self.driver.between_steps(update)

    def encode_chat(self, messages: Conversation, **template_options: Any) -> list[int]:
        """The token ids of a conversation under the chat template, up to the model's turn."""
        return self._require_tokenizer("chat").apply_chat_template(
            list(messages), add_generation_prompt=True, return_dict=False, **template_options
        )

    def encode_question(self, text: str) -> list[int]:
        """One turn of the user's under the chat template, or the bare text if there is none."""
        if self._require_tokenizer("a text prompt").chat_template is None:
            return self._encode(text)
        return self.encode_chat([{"role": "user", "content": text}])

    @cached_property
    def _grammars(self) -> "Grammars":
        try:
            from forerun.engine.grammar import Grammars
        except ModuleNotFoundError as error:
            raise ImportError(f"json_schema needs the [json] extra: {error}") from error
        return Grammars(self._require_tokenizer("json_schema"), self.target)

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._require_tokenizer("a text prompt").encode(prompt) if prompt else []
        try:
            return [operator.index(token) for token in prompt]
        except TypeError:
            raise ValueError("a prompt must be a text or a list of token ids") from None

    def _require_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer: pass tokenizer= to LLM")
        return self.tokenizer


def load_tokenizer(source: str | PathLike[str]) -> Any:
    """The model's tokenizer, or None for a folder that holds only weights."""
    folder = Path(source)
    if folder.is_dir() and not any(folder.glob("tokenizer*")):
        return None
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _check_at_least(minimum: int, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value >= minimum:
            raise ValueError(f"{name} must be at least {minimum}, not {value}")
