"""Mixed traffic and faults. `python -m tests.engine.soak 10000` runs it at length."""

import gc
import random
import sys
from collections import Counter
from contextlib import nullcontext

import torch

from forerun import SamplingParams
from forerun.testing import FailingAllocation
from tests.models import CONFIGS, VOCAB, tiny_llm, tiny_model

WAVE = 40
MAX_SEQ_LEN = 80
# A request with this temperature has NaN logits once it is 30 tokens long.
CURSED = 0.5
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.2},
    {"temperature": 0.8},
    {"top_k": 6, "top_p": 0.9, "logprobs": 1},
    {"min_p": 0.1, "presence_penalty": 0.4, "stop_token_ids": [3, 4], "min_tokens": 1},
    {"temperature": CURSED},
]


def soak(num_requests, seed):
    rng, tally = random.Random(seed), Counter()
    model = tiny_model("gemma3_text")
    plain = tiny_llm(None, model, max_seq_len=MAX_SEQ_LEN, prefix_caching=False)
    engines = [_engine(worker, model, rng) for worker in CONFIGS]
    stems = [[rng.randrange(VOCAB) for _ in range(50)] for _ in range(3)]
    tensor_bytes = []
    for wave in range(-(-num_requests // WAVE)):
        requests = [_request(rng, stems) for _ in range(WAVE)]
        llm = engines[wave % len(engines)]
        pages = llm.core.runner.attention.cache.pages
        free_pages = pages.free_pages
        results = _serve(llm, requests, rng, tally)
        assert pages.free_pages == free_pages
        assert not any(pages.owned)
        assert not llm.core.scheduler.running

        expected = plain.generate(*zip(*requests, strict=True))
        for (prompt, params), ours, theirs in zip(requests, results, expected, strict=True):
            cut = len(ours.token_ids) if ours.finish_reason in ("abort", "error") else None
            assert ours.token_ids == theirs.token_ids[:cut], (wave, prompt, params)
            assert ours.finish_reason != "error" or params.temperature == CURSED
            tally["finished" if cut is None else ours.finish_reason] += 1
            tally["preempted"] += ours.stats.preemptions
            tally["hit"] += ours.stats.cached_prompt_tokens > 0
        if (wave + 1) % (4 * len(engines)) == 0:
            tensor_bytes.append(_live_tensor_bytes())
    if tensor_bytes:
        assert tensor_bytes[-1] < 1.05 * tensor_bytes[0], tensor_bytes
        tally |= Counter(first_tensor_bytes=tensor_bytes[0], last_tensor_bytes=tensor_bytes[-1])
    return tally


def _engine(worker, model, rng):
    config = rng.choice([{}, {"adaptive_draft_len": True}, {"draft_len_schedule": {2: 3, 4: 1}}])
    llm = tiny_llm(
        worker,
        model,
        config=config,
        max_batch_size=6,
        max_seq_len=MAX_SEQ_LEN,
        kv_cache_tokens=2 * MAX_SEQ_LEN,
        prefill_chunk_size=rng.choice([7, 16, 64]),
    )
    # A measured cost would let the machine's load decide which events a seed meets.
    llm.core.speculator.adapt(lambda: lambda batch, drafts, depth: 20 + batch + drafts + depth)

    def curse(worker, arguments):
        logits, step = arguments[3], arguments[5]
        slots = step.slots[step.layout.requests[step.logit_rows]]
        is_late = step.position_ids[step.logit_rows] >= 30
        logits[is_late & (step.requests.sampling.temperature[slots] == CURSED)] = torch.nan

    llm.worker.register_forward_pre_hook(curse)
    return llm


def _request(rng, stems):
    prompt = [*rng.choice(stems)[: rng.randrange(50)], rng.randrange(VOCAB)]
    options = rng.choice(OPTIONS) | {"seed": rng.getrandbits(32), "max_tokens": rng.randint(1, 36)}
    return prompt, SamplingParams(**options)


def _serve(llm, requests, rng, tally):
    results, busy = [], True
    while busy or len(results) < len(requests):
        for request in requests[len(results) : len(results) + rng.randrange(3)]:
            results.append(llm.submit(*request))
        if results and rng.random() < 0.04:
            llm.abort(rng.choice(results))
        try:
            with FailingAllocation(rng.randrange(900)) if rng.random() < 0.08 else nullcontext():
                busy = llm.step()
        except torch.OutOfMemoryError:
            tally["oom"] += 1
            busy = True
    return results


def _live_tensor_bytes():
    gc.collect()
    tensors = [one for one in gc.get_objects() if type(one) is torch.Tensor]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


if __name__ == "__main__":
    print(dict(soak(int(sys.argv[1]), seed=1)))
