"""SGLang's tokens per second, plain and with the plug-in. All run in turns.

Run it in the environment that `make test-sglang` sets up. SGLang's own n-grams can't run there:
they need its compiled kernels, and an attention back end that takes a tree's mask.
"""

import time
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from benchmarks import demo_model
from benchmarks.in_turns import BATCH_SIZES, compare
from benchmarks.machine import describe_machine
from forerun.cli.prompts import Prompt, read_prompts
from tests.hosts.demo import encode
from tests.hosts.sglang_server import Server, running_sglang

_TREE = {"use_dynamic_tree": True}
CONTENDERS = {
    "plain": None,
    # Our attention and sampling alone, which also differ from SGLang's.
    "Forerun, no drafts": {"decoding_type": "NGram", "draft_len_schedule": {1: 0}},
    "Forerun's n-gram tree": {"decoding_type": "NGram", **_TREE},
    "Forerun's MTP tree": {"decoding_type": "MTP", **demo_model.MTP, **_TREE},
    "Forerun's DSpark tree": {"decoding_type": "DSpark", **demo_model.DSPARK, **_TREE},
}


def serve(config: dict[str, Any] | None, dtype: str = "bfloat16") -> AbstractContextManager[Server]:
    return running_sglang(
        config,
        {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        forks=False,
        dtype=dtype,
        disable_radix_cache=True,
        chunked_prefill_size=None,
        context_length=demo_model.MAX_SEQ_LEN,
        max_running_requests=max(BATCH_SIZES),
        max_total_tokens=max(BATCH_SIZES) * demo_model.MAX_SEQ_LEN,
    )


def answer(server: Server, prompts: list[Prompt], max_tokens: int, total: Counter[str]) -> None:
    token_ids = encode(prompt.text for prompt in prompts)
    began = time.perf_counter()
    results = server.generate(token_ids, max_new_tokens=max_tokens)
    total["seconds"] += time.perf_counter() - began
    for result in results:
        tokens = len(result["output_ids"])
        total.update(tokens=tokens, steps=1 + result["meta_info"].get("spec_verify_ct", tokens - 1))


def main() -> None:
    parser = demo_model.parser("sglang_plugin", __doc__)
    parser.add_argument("--every", type=int, default=6, help="Take every n-th prompt.")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    servers = {name: serve(config) for name, config in CONTENDERS.items()}
    servers["plain, float32"] = serve(None, "float32")
    print(f"{describe_machine()}, SGLang {version('sglang')}")
    with ExitStack() as stack:
        answers = {name: partial(answer, stack.enter_context(s)) for name, s in servers.items()}
        compare(answers, read_prompts(options.prompts)[:: options.every], options.max_tokens)


if __name__ == "__main__":
    main()
