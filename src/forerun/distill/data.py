"""Training data: the target's own answers and its states along them, kept in shards on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.checkpoints.distilled import describe_target
from forerun.checkpoints.target import Target
from forerun.config import SamplingParams
from forerun.distill.prompts import Question, encode, which_fit, write_prompts
from forerun.distill.storage import staged
from forerun.engine import LLM, Generation
from forerun.host import FeatureLayer, RequestUpdate, WorkerNeeds
from forerun.workers import PlainWorker

SHARD_PROMPTS = 512
MAX_PROMPT_TOKENS = 2048
MIN_ANSWER_TOKENS = 4
# The cache has room for prompts of this length on average. With longer ones, fewer run at once.
TYPICAL_PROMPT_TOKENS = 256
# Users decode both greedily and by sampling, so the answers take turns.
TEMPERATURES = (0.7, 0.7, 0.0)


@dataclass(frozen=True)
class Example:
    """One prompt and its answer, of n tokens in all.

    Attributes:
        tokens: [n].
        states: Each feature's [n, hidden size].
    """

    tokens: Tensor
    prompt_len: int
    states: dict[FeatureLayer, Tensor]


class FeatureWorker(PlainWorker):
    """Decodes plainly, and has the engine compute these features for every row."""

    def __init__(self, features: tuple[FeatureLayer, ...]) -> None:
        super().__init__()
        self.features = features

    def needs(self, draft_model: Any) -> WorkerNeeds:
        needs = super().needs(draft_model)
        return replace(needs, feature_layers=self.features, prefix_lookahead=None)


def generate_data(
    target: Target,
    tokenizer: Any,
    folder: Path,
    features: tuple[FeatureLayer, ...],
    *,
    prompts: Sequence[Question],
    num_prompts: int,
    max_tokens: int,
    batch_size: int,
    seed: int,
    report: Callable[[int, int], None],
) -> list[Example]:
    """Answers the prompts that fit, and as many of the model's own as make `num_prompts`.

    Shards that are in `folder` already are kept, so an interrupted run goes on where it stopped.

    Args:
        report: Called with the number of prompts that are done, and of all.
    """
    max_seq_len = min(target.max_positions, MAX_PROMPT_TOKENS + max_tokens)
    llm = LLM(
        target,
        FeatureWorker(features),
        tokenizer=tokenizer,
        max_batch_size=batch_size,
        max_seq_len=max_seq_len,
        kv_cache_tokens=max(max_seq_len, batch_size * (TYPICAL_PROMPT_TOKENS + max_tokens)),
    )
    limit = min(MAX_PROMPT_TOKENS, max_seq_len - MIN_ANSWER_TOKENS)
    prompts = list(compress(prompts, which_fit(llm, prompts, limit)))
    num_prompts = max(num_prompts, len(prompts))

    identity = describe_target(target).model_dump_json()
    num_shards = -(-num_prompts // SHARD_PROMPTS)
    examples: list[Example] = []
    for shard in range(num_shards):
        report(len(examples), num_prompts)
        given = list(prompts[shard::num_shards])
        seeds = [seed * num_prompts + index for index in range(shard, num_prompts, num_shards)]
        recipe = json.dumps([identity, given, seeds, max_tokens]).encode()
        path = folder / f"data-{hashlib.sha256(recipe).hexdigest()[:16]}.safetensors"
        if not _has_features(path, features):
            texts = given + write_prompts(llm, seeds[len(given) :])
            encoded = [encode(llm, text) for text in texts]
            _save_shard(path, answer(llm, encoded, seeds, max_tokens))
        examples += _load_shard(path, features)
    report(num_prompts, num_prompts)
    return examples


def answer(
    llm: LLM, prompts: list[list[int]], seeds: Sequence[int], max_tokens: int
) -> list[Example]:
    """The answers of an engine that runs a `FeatureWorker`."""
    recorded: dict[Generation, list[Any]] = {}

    def record(update: RequestUpdate) -> None:
        if update.start == 0:  # a preempted request begins again
            recorded[update.request_id] = []
        recorded[update.request_id].append(update.hidden_states)

    params = [
        SamplingParams(temperature=TEMPERATURES[index % 3], seed=seed, max_tokens=max_tokens)
        for index, seed in enumerate(seeds)
    ]
    with llm.watch(record, hidden_states=True):
        results = llm.generate(prompts, params)
    features, examples = llm.worker.needs(None).feature_layers, []
    for result in results:
        if result.error:
            raise ValueError(f"generating the training data failed: {result.error}")
        # The target never ran on the last token.
        tokens = torch.tensor(result.prompt_token_ids + result.token_ids[:-1])
        states = torch.cat(recorded.pop(result))[: len(tokens)].chunk(len(features), dim=1)
        by_feature = dict(zip(features, states, strict=True))
        examples.append(Example(tokens, len(result.prompt_token_ids), by_feature))
    return examples


def _has_features(path: Path, features: tuple[FeatureLayer, ...]) -> bool:
    if not path.exists():
        return False
    with safe_open(path, "pt") as shard:
        return {f"states.{feature}" for feature in features} <= set(shard.keys())


def _save_shard(path: Path, examples: list[Example]) -> None:
    tensors = {
        "tokens": torch.cat([example.tokens for example in examples]),
        "lengths": torch.tensor([len(example.tokens) for example in examples]),
        "prompt_lens": torch.tensor([example.prompt_len for example in examples]),
    }
    for feature in examples[0].states:
        tensors[f"states.{feature}"] = torch.cat([example.states[feature] for example in examples])
    with staged(path.parent) as folder:
        save_file(tensors, folder / path.name)


def _load_shard(path: Path, features: tuple[FeatureLayer, ...]) -> list[Example]:
    with safe_open(path, "pt") as shard:
        lengths = shard.get_tensor("lengths").tolist()
        tokens = shard.get_tensor("tokens").split(lengths)
        prompt_lens = shard.get_tensor("prompt_lens").tolist()
        states = {name: shard.get_tensor(f"states.{name}").split(lengths) for name in features}
    return [
        Example(tokens[index], prompt_lens[index], {name: states[name][index] for name in features})
        for index in range(len(lengths))
    ]
