"""vLLM's tokens per second: plain, with its own n-grams, and with the plug-in. All run in turns.

Run it in the environment that `make test-vllm` sets up. That build lacks oneDNN and a compiler for
Triton, and the interpreter's cost per step would flatter speculation. So, for every contender:

- the target's weights are packed for PyTorch's oneDNN, as vLLM's own would pack them;
- vLLM's kernels for sampling and verifying are done in PyTorch, for greedy requests, and are timed;
- the clock stops in its other kernels, which arrange inputs and look up its own n-grams.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import vllm
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from triton.runtime.interpreter import InterpretedFunction

from benchmarks import demo_model
from benchmarks.in_turns import BATCH_SIZES, compare
from benchmarks.machine import describe_machine
from forerun.cli.prompts import Prompt, read_prompts
from forerun.models.packing import linear_of

MAX_LEN = 384
RUNNER = "vllm.v1.worker.gpu"


def _theirs(drafts: int) -> dict[str, Any]:
    # vLLM verifies as many drafts without a match, so even one token's match is worth taking.
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 5}
    return {"method": "ngram", "num_speculative_tokens": drafts, **lookup}


def _ours(decoding_type: str, drafts: int, **options: Any) -> dict[str, Any]:
    config = {"decoding_type": decoding_type, "max_draft_len": drafts, **options}
    return {"method": "forerun", "speculator_options": {"config": config}}


_WIDTH_ONE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 1}
CONTENDERS = {
    "plain": None,
    **{f"vLLM's n-grams, {drafts}": _theirs(drafts) for drafts in (3, 6)},
    "Forerun's n-grams, 3": _ours("NGram", 3),
    **{f"Forerun's MTP, {drafts}": _ours("MTP", drafts, **demo_model.MTP) for drafts in (2, 3)},
    "Forerun's DSpark, 4": _ours("DSpark", 4, **demo_model.DSPARK),
    "Forerun's DSpark with n-grams, 7 or 4": _ours(
        "DSpark", 7, draft_len_schedule={4: 7, 8: 4}, **demo_model.DSPARK, **_WIDTH_ONE
    ),
}


def load(speculation: dict[str, Any] | None) -> vllm.LLM:
    llm = vllm.LLM(
        demo_model.MODEL,
        dtype="bfloat16",
        speculative_config=speculation,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=MAX_LEN,
        max_num_seqs=max(BATCH_SIZES),
        kv_cache_memory_bytes=2**27,
    )
    llm.apply_model(_pack)
    return llm


def measure(engines: dict[str, vllm.LLM], prompts: list[Prompt], max_tokens: int) -> None:
    print(f"{describe_machine()}, vLLM {vllm.__version__}")
    compare({name: partial(_answer, llm) for name, llm in engines.items()}, prompts, max_tokens)


def _answer(llm: vllm.LLM, prompts: list[Prompt], max_tokens: int, total: Any) -> None:
    chats = [[{"role": "user", "content": prompt.text}] for prompt in prompts]
    params = vllm.SamplingParams(temperature=0, max_tokens=max_tokens)
    with _timing(total):
        results = llm.chat(chats, params, use_tqdm=False)
    total["tokens"] += sum(len(result.outputs[0].token_ids) for result in results)


def _pack(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "cpu_linear"):
            packed = linear_of(layer.weight.data)
            layer.cpu_linear = partial(lambda linear, rows, weight, bias: linear(rows), packed)


def _sample(total: Any, logits: Tensor, *_: Any, **__: Any) -> Tensor:
    total["steps"] += 1
    return torch.from_numpy(logits.float().numpy().argmax(1))


def _verify(
    total: Any, logits: Tensor, _: None, inputs: Tensor, offsets: Tensor, *more: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    """`inputs` [rows] are the tokens that gave `logits`, so a row's draft is the next row's."""
    most_drafts, sizes = more[6], offsets.diff()
    best = _sample(total, logits)
    tokens, is_right = (
        pad_sequence(list(each.split(sizes.tolist())), batch_first=True)
        for each in (best, best == inputs.roll(-1))
    )
    lengths = torch.minimum(is_right.cumprod(1).sum(1) + 1, sizes)
    return F.pad(tokens, (0, most_drafts + 1 - tokens.shape[1])), lengths.int()


@contextmanager
def _timing(total: Any) -> Iterator[None]:
    run = InterpretedFunction.run

    def off_the_clock(*arguments: Any, **keywords: Any) -> None:
        began = time.perf_counter()
        run(*arguments, **keywords)
        total["interpreted"] += (seconds := time.perf_counter() - began)
        total["seconds"] -= seconds

    with (
        mock.patch.object(InterpretedFunction, "run", off_the_clock),
        mock.patch(f"{RUNNER}.sample.sampler.gumbel_sample", partial(_sample, total)),
        mock.patch(
            f"{RUNNER}.spec_decode.rejection_sampler.rejection_sample", partial(_verify, total)
        ),
    ):
        began = time.perf_counter()
        yield
        total["seconds"] += time.perf_counter() - began


if __name__ == "__main__":
    parser = demo_model.parser("vllm_plugin", __doc__)
    parser.add_argument("--every", type=int, default=6, help="Take every n-th prompt.")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--only", default="", help="A pattern of contenders' names.")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if name == "plain" or re.search(options.only, name)]
    loaded = {name: load(CONTENDERS[name]) for name in names}
    measure(loaded, read_prompts(options.prompts)[:: options.every], options.max_tokens)
