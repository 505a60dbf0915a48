"""Training data: the target's own answers and its states along them, kept in shards on disk."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.checkpoints.distilled import TargetRecord
from forerun.checkpoints.target import Target
from forerun.config import SamplingParams
from forerun.distill.prompts import Question, encode, which_fit, write_prompts
from forerun.distill.storage import staged
from forerun.engine import LLM
from forerun.host import FeatureLayer, Phase, WorkerNeeds
from forerun.workers import PlainWorker

SHARD_PROMPTS = 512
MAX_PROMPT_TOKENS = 2048
MIN_ANSWER_TOKENS = 4
# The engine that writes prompts must leave a GPU's memory to the one that answers them.
WRITER_CACHE_TOKENS = 65_536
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


@dataclass
class _Recording:
    prompt_len: int = 0
    tokens: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)


class _Recorder(PlainWorker):
    """Decodes plainly, and keeps each request's rows."""

    def __init__(self, features: tuple[FeatureLayer, ...]) -> None:
        super().__init__()
        self.features = features
        self.recordings: list[_Recording] = []
        self._by_slot: dict[int, _Recording] = {}
        self.register_forward_pre_hook(_Recorder._record)

    def needs(self, draft_model: Any) -> WorkerNeeds:
        return replace(
            super().needs(draft_model), feature_layers=self.features, prefix_lookahead=None
        )

    def _record(self, arguments: tuple[Any, ...]) -> None:
        input_ids, _, hidden_states, _, _, spec_metadata, _ = arguments
        sizes = [work.num_rows for work in spec_metadata.work]
        rows = input_ids.cpu().split(sizes), hidden_states.cpu().split(sizes)
        for work, tokens, states in zip(spec_metadata.work, *rows, strict=True):
            if work.start == 0:
                self._by_slot[work.slot] = _Recording()
                self.recordings.append(self._by_slot[work.slot])
            recording = self._by_slot[work.slot]
            recording.tokens.append(tokens)
            recording.states.append(states)
            if work.phase == Phase.LAST_CHUNK:
                recording.prompt_len = work.start + work.num_rows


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
        tokenizer=tokenizer,
        max_batch_size=batch_size,
        max_seq_len=max_seq_len,
        kv_cache_tokens=max(max_seq_len, min(batch_size * max_seq_len, WRITER_CACHE_TOKENS)),
    )
    limit = min(MAX_PROMPT_TOKENS, max_seq_len - MIN_ANSWER_TOKENS)
    prompts = list(compress(prompts, which_fit(llm, prompts, limit)))
    num_prompts = max(num_prompts, len(prompts))

    identity = TargetRecord.of(target).model_dump_json()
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
            _save_shard(path, answer(target, features, encoded, seeds, max_tokens, batch_size))
        examples += _load_shard(path, features)
    report(num_prompts, num_prompts)
    return examples


def answer(
    target: Target,
    features: tuple[FeatureLayer, ...],
    prompts: list[list[int]],
    seeds: Sequence[int],
    max_tokens: int,
    batch_size: int,
) -> list[Example]:
    recorder = _Recorder(features)
    # Room for the longest requests at once: one that was preempted would be recorded twice.
    lengths = sorted(len(prompt) + max_tokens for prompt in prompts)
    llm = LLM(
        target,
        recorder,
        max_batch_size=batch_size,
        max_seq_len=min(lengths[-1], target.max_positions),
        kv_cache_tokens=sum(length + 32 for length in lengths[-batch_size:]),
        cuda_graphs=False,  # a replay wouldn't call the recorder's hook
    )
    params = [
        SamplingParams(temperature=TEMPERATURES[index % 3], seed=seed, max_tokens=max_tokens)
        for index, seed in enumerate(seeds)
    ]
    for result in llm.generate(prompts, params):
        if result.error:
            raise ValueError(f"generating the training data failed: {result.error}")
    return [
        Example(
            torch.cat(recording.tokens),
            recording.prompt_len,
            dict(zip(features, torch.cat(recording.states).chunk(len(features), 1), strict=True)),
        )
        for recording in recorder.recordings
    ]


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
