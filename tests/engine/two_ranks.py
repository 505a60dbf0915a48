"""What each rank runs under torchrun, and what one process runs to compare."""

import json
import sys
from pathlib import Path

import torch

from forerun import LLM, NGramDecodingConfig, SamplingParams
from forerun.checkpoints.target import Target
from forerun.host import Ranks
from tests.models import (
    CONFIGS,
    FIXED,
    TREE,
    dspark_drafter,
    mtp_drafter,
    random_prompts,
    token_ids,
)

VOCAB = 700
PROMPTS = random_prompts([3, 20, 9], vocab=VOCAB)
TRAFFIC = {
    "simple": [SamplingParams(temperature=seed / 2, seed=seed, max_tokens=12) for seed in range(3)],
    "filtered": SamplingParams(top_p=0.8, frequency_penalty=0.5, seed=1, max_tokens=8),
}


def make_llm(target, worker, **options):
    drafter = (dspark_drafter if "dspark" in worker else mtp_drafter)(target)
    config = CONFIGS[worker].model_copy(update=options)
    return LLM(target, config, draft_model=drafter, max_batch_size=3, prefill_chunk_size=16)


def exact_runs(target):
    runs = {}
    for worker in ("eagle", "tree", "dspark"):
        llm = make_llm(target, worker)
        for name, params in TRAFFIC.items():
            results = llm.generate(PROMPTS, params)
            runs[f"{worker} {name}"] = token_ids(results), [one.stats.accepted for one in results]
    return runs


def disturbed_run(target):
    """Each rank has noise of its own in all logits, its own timings, and no seed."""
    llm = make_llm(target, "eagle", adaptive_draft_len=True, use_rejection_sampling=True)
    rank, log = target.ranks.rank, []
    torch.manual_seed(rank)
    llm.core.speculator.draft_scheduler._cost = lambda batch, drafts, depth: (
        20 + (drafts + depth) * (0.1 + 50 * rank)
    )
    llm.draft_model.register_forward_hook(lambda _, inputs, out: out + 0.2 * torch.randn_like(out))

    def disturb(worker, arguments):
        arguments[3].add_(torch.randn_like(arguments[3]))
        log.append([arguments[0].tolist(), arguments[5].draft_len])

    llm.worker.register_forward_pre_hook(disturb)
    params = [SamplingParams(temperature=n % 2, max_tokens=30) for n in range(3)]
    return token_ids(llm.generate(PROMPTS, params)), log


def recycled_run(target):
    """These logits are joined in part, so the drafts differ from one rank's, but not the tokens."""
    config = NGramDecodingConfig(is_public_pool=True, **TREE, **FIXED)
    results = LLM(target, config, max_batch_size=3).generate(PROMPTS * 2, TRAFFIC["simple"] * 2)
    return token_ids(results), sum(one.stats.accepted for one in results)


def exchanged_widths(target):
    widths, gather, llm = {}, Ranks.gather, LLM(target)
    for name, params in TRAFFIC.items():

        def spy(ranks, tensor, name=name):
            widths[name] = tensor.shape[1]
            return gather(ranks, tensor)

        Ranks.gather = spy
        llm.generate(PROMPTS, params)
    Ranks.gather = gather
    return widths


def nan_in_one_shard(target):
    if target.ranks.rank == 1:
        head = target.model.get_output_embeddings()
        head.register_forward_hook(
            lambda _, inputs, out: out.index_fill(-1, torch.tensor(5), torch.nan)
        )
    return [one.finish_reason for one in LLM(target).generate(PROMPTS, TRAFFIC["simple"])]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sharded = Target(folder, tensor_parallel=True)
    report = {
        "kv_heads": sharded.cache_shapes[0][0],
        "exact": exact_runs(sharded),
        "disturbed": disturbed_run(sharded),
        "recycled": recycled_run(sharded),
        "widths": exchanged_widths(sharded),
        "nan": nan_in_one_shard(sharded),
    }
    (folder / f"rank{sharded.ranks.rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
