"""Work grows no faster than the load. It is counted, and never timed."""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import forerun
from forerun import SamplingParams
from forerun.engine import text
from tests.models import CONFIGS, random_prompts, tiny_llm, tiny_model, tiny_tokenizer

aten = torch.ops.aten
# These touch only chosen parts of their first argument, or none of it.
SPARING = {aten.index, aten.index_select, aten.gather, aten.embedding, aten.index_put_}
SPARING |= {aten.index_copy_, aten.new_empty, aten.new_zeros}
PACKAGE = str(Path(forerun.__file__).parent)
WORKERS = [None, *CONFIGS]


class TensorWork(TorchDispatchMode):
    """Notes the size of every tensor that an operation reads whole or makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            touched = tree_leaves((args, kwargs, result))
            if func.overloadpacket in SPARING:
                touched = [one for one in touched if one is not args[0]]
            self.sizes += [one.numel() for one in touched if isinstance(one, torch.Tensor)]
        return result


@contextmanager
def lines_run():
    """Gives a list with an entry for each line of Forerun's that runs."""
    lines, earlier = [], sys.gettrace()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        lines.append(frame.f_lineno)
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


def long_model(**overrides):
    return tiny_model(max_position_embeddings=4096, num_hidden_layers=1, **overrides)


def work_of_steps(worker, *, queued=4, prompt=20, steps=6, untraced=1, **options):
    """Tensor elements and Python lines. Requests end, and others are admitted, on the way."""
    options = {"max_seq_len": 64, "kv_cache_tokens": 640, "max_batch_size": 2} | options
    llm = tiny_llm(worker, long_model(), prefill_chunk_size=4096, **options)
    for index, tokens in enumerate(random_prompts([prompt] * queued)):
        llm.submit(tokens, SamplingParams(temperature=0.5, seed=index, max_tokens=4 + 30 * index))
    for _ in range(untraced):
        llm.step()
    with TensorWork() as tensors, lines_run() as lines:
        for _ in range(steps):
            llm.step()
    return sum(tensors.sizes), len(lines)


@pytest.mark.parametrize("worker", WORKERS)
def test_a_step_costs_the_same_with_ten_times_the_pool_context_limit_and_queue(worker):
    work_of_steps(worker, steps=0)  # fills whatever is made once per process
    usual = work_of_steps(worker)
    assert min(usual) > 1000
    assert work_of_steps(worker, kv_cache_tokens=6400, max_seq_len=640, queued=40) == usual


@pytest.mark.parametrize("worker", ["ngram", "dspark_tree"])
def test_a_step_that_searches_the_history_is_linear_in_it(worker):
    limits = {"max_seq_len": 2100, "kv_cache_tokens": 2100, "queued": 1, "steps": 1}
    short, long = (work_of_steps(worker, prompt=length, **limits) for length in (200, 2000))
    assert short[0] < long[0] <= 10 * short[0]
    assert long[1] - short[1] < 2000 - 200  # no Python loop goes over the tokens


@pytest.mark.parametrize("worker", WORKERS)
def test_no_tensor_spans_the_prompt_and_the_vocabulary(worker):
    length, vocab_size = 200, 8192
    llm = tiny_llm(worker, long_model(vocab_size=vocab_size), max_batch_size=1, max_seq_len=256)
    params = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=2, max_tokens=3, seed=0)
    with TensorWork() as tensors:
        llm.generate(random_prompts([length]), params)
    assert vocab_size < max(tensors.sizes) < length * vocab_size / 2


@pytest.mark.parametrize("token", ["a", "<end>"], ids=["text", "special"])
def test_each_token_is_decoded_only_a_few_times(token, monkeypatch):
    tokenizer, decoded = tiny_tokenizer(), []
    decode, make_stream = text.Vocabulary.decode, text.DecodeStream

    def counting(function):
        return lambda owner, tokens: decoded.append(len(tokens)) or function(owner, tokens)

    monkeypatch.setattr(text.Vocabulary, "decode", counting(decode))
    monkeypatch.setattr(
        text, "DecodeStream", lambda **kw: SimpleNamespace(step=counting(make_stream(**kw).step))
    )
    llm = tiny_llm("ngram", long_model(vocab_size=257), tokenizer=tokenizer, max_seq_len=512)
    only = {tokenizer.convert_tokens_to_ids(token): 100}
    options = {"ignore_eos": True, "skip_special_tokens": False, "stop": ["never"]}
    params = SamplingParams(temperature=0, logit_bias=only, max_tokens=300, **options)
    *_, last = llm.stream("A long prompt. " * 10, params)
    assert len(last.generation.token_ids) == 300
    assert 300 <= sum(decoded) <= 300 * 24
