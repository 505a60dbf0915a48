"""Which requests make Triton compile. Its cache keys are counted, and nothing is compiled."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from forerun import LLM, NGramDecodingConfig, SamplingParams
from forerun.engine.warm_up import compile_kernels
from forerun.kernels import backend
from forerun.kernels.verify import Feature, SamplingBatch, TokenCounts, sample_drafts, verify
from tests.kernels import sm90
from tests.models import tiny_model

VOCAB, SLOTS, MAX_DRAFTS = 4112, 64, 80
USUAL = [{"temperature": 0}, {}, {"top_k": 1}, {"top_p": 0.9}, {"top_k": 16, "min_p": 0.1}]
EDITS = [{"frequency_penalty": 0.5}, {"logit_bias": {3: 1.0}}]
EDITS += [{"repetition_penalty": 1.1, "min_tokens": 2, "stop_token_ids": [1]}]


class _NotCompiled(Exception):
    pass


@contextlib.contextmanager
def cache_keys():
    """Collects the name and key of each kernel that would be compiled. Nothing is launched."""
    import triton

    keys, run = set(), triton.JITFunction.run

    def note(*, key, fn, **details):
        keys.add((fn.name, key))
        raise _NotCompiled

    def skip(kernel, *args, **kwargs):
        with contextlib.suppress(_NotCompiled):
            run(kernel, *args, **kwargs)

    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note),
        mock.patch.object(triton.JITFunction, "run", skip),
    ):
        yield keys


def step(params, method, batch, drafts):
    # Views into one buffer, as an engine may have them, start at any address.
    indices = torch.zeros(3 * batch + 1, dtype=torch.int64)
    positions, slots, offsets = indices.split([batch, batch, batch + 1])
    tokens = torch.zeros(batch, drafts, dtype=torch.int64)
    logits = torch.empty(batch * (drafts + 1), VOCAB, dtype=torch.bfloat16)
    sample_drafts(logits[:batch], params, positions, method, slots=slots, depth=drafts)
    is_tree, is_penalised = method == "match", Feature.PENALTIES in params.features
    verify(
        logits,
        tokens,
        params,
        positions,
        tokens if is_tree else None,
        None if is_tree else logits.new_empty(batch, drafts, VOCAB),
        method,
        slots=slots,
        offsets=offsets,
        history=TokenCounts(SLOTS, VOCAB) if is_penalised else None,
        forced_acceptance=20.0,
    )


def serve(method):
    params = SamplingBatch(SLOTS)
    with cache_keys() as keys:

        def compiled_for(extras, shapes):
            before = set(keys)
            for usual, extra, shape in itertools.product(USUAL, extras, shapes):
                params.set(0, SamplingParams(**usual, **extra))
                step(params, method, *shape)
            return sorted(name for name, _ in keys - before)

        for _ in params.usual_signatures():
            for shape in itertools.product((1, SLOTS), (0, MAX_DRAFTS)):
                step(params, method, *shape)
        assert keys
        shapes = list(itertools.product((1, 3, 16, 33), (0, 1, 16, 40, MAX_DRAFTS)))
        assert compiled_for([{}], shapes) == []
        logprobs = [{"logprobs": count} for count in (0, 1, 5, 16)]
        assert compiled_for(logprobs, shapes) == ["logprobs_kernel"]
        assert len(compiled_for(EDITS, [(1, 1), (3, 16), (2, 40)])) == (
            2 if method == "block" else 1
        )


@pytest.mark.parametrize("method", ["match", "rejection", "block"])
def test_usual_requests_compile_nothing_and_other_options_once(method):
    sm90.compile_launches(serve, method)


class BothBackEnds:
    """Triton's launchers make their cache keys, and PyTorch's do the work."""

    def __init__(self, torch_backend, tensor, choose=backend.choose):
        self._both = choose(torch_backend, tensor), torch_backend

    def __getattr__(self, name):
        return lambda *args: [getattr(each, name)(*args) for each in self._both][1]


def serve_with_the_engine():
    with cache_keys() as keys, mock.patch.object(backend, "choose", BothBackEnds):
        model = tiny_model(dtype=torch.bfloat16, max_position_embeddings=256)
        config = NGramDecodingConfig(adaptive_draft_len=False)
        llm = LLM(model, config, device="cpu", max_batch_size=4, prefill_chunk_size=128)
        compile_kernels(llm.core.runner, 128)
        at_start_up = set(keys)
        prompts = [[1, 2, 3] * count for count in (1, 3, 7, 20, 60)]
        params = [SamplingParams(seed=0, max_tokens=5, **options) for options in USUAL]
        for prompt, one in zip(prompts, params, strict=True):
            llm.generate(prompt, one)
        llm.generate(prompts, params)
        assert at_start_up
        assert [name for name, _ in keys - at_start_up] == []


def test_the_engine_compiles_for_usual_requests_at_start_up():
    sm90.compile_launches(serve_with_the_engine)
