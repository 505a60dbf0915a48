"""What is measured, in parts that can each run alone."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from forerun import DecodingConfig, DSparkDecodingConfig, MTPDecodingConfig, NGramDecodingConfig

TOKENS_PER_STEP = 3.5
CONTEXT, LONG_CONTEXT = 1024, 16_384
TRANSFORMERS = "transformers"

# Sizes are fixed, as a scheduler would learn nothing true from a random drafter.
WORKERS: dict[str, DecodingConfig | None] = {
    "plain": None,
    "n-gram": NGramDecodingConfig(adaptive_draft_len=False),
    "Eagle": MTPDecodingConfig(max_draft_len=3, adaptive_draft_len=False),
    "vanilla": MTPDecodingConfig(max_draft_len=3, use_mtp_vanilla=True, adaptive_draft_len=False),
    "MTP tree": MTPDecodingConfig(use_dynamic_tree=True, adaptive_draft_len=False),
    "DSpark": DSparkDecodingConfig(adaptive_draft_len=False),
    "DSpark tree": DSparkDecodingConfig(use_dynamic_tree=True, adaptive_draft_len=False),
}


class Case(NamedTuple):
    worker: str
    batch: int
    context: int


@dataclass(frozen=True)
class Size:
    """The models' shapes, and for how long they run.

    Attributes:
        target: Options of a `Qwen3Config`.
        steps: In each round, and in the warm-up before them.
        probe_bytes: How much memory is read to find the bandwidth.
    """

    target: dict[str, Any]
    dspark_layers: int
    dspark_features: tuple[int, ...]
    markov_rank: int
    rounds: int
    steps: int
    probe_bytes: int


# DSpark's shape is that of DeepSpec's checkpoint for this model.
QWEN3_8B = Size(
    target={
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    },
    dspark_layers=5,
    dspark_features=(1, 9, 17, 25, 33),
    markov_rank=256,
    rounds=7,
    steps=10,
    probe_bytes=2**32,
)
TINY = Size(
    target={
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1024,
    },
    dspark_layers=1,
    dspark_features=(0,),
    markov_rank=16,
    rounds=2,
    steps=3,
    probe_bytes=2**16,
)


def _grid(batches: list[int], context: int) -> list[Case]:
    return [Case(worker, batch, context) for batch, worker in product(batches, WORKERS)]


PARTS = {
    "batch-1": _grid([1], CONTEXT),
    TRANSFORMERS: [Case(TRANSFORMERS, 1, CONTEXT)],
    "batch-16-and-64": [
        case for case in _grid([64, 16], CONTEXT) if case.worker in ("plain", "Eagle", "MTP tree")
    ],
    "batch-2-to-16": _grid([2, 4, 8, 16], CONTEXT),
    "batch-32-to-128": _grid([32, 64, 128], CONTEXT),
    "long-context": _grid([1, 2, 4, 8], LONG_CONTEXT),
}
REHEARSAL = [Case(TRANSFORMERS, 1, 32), *_grid([1], 32), Case("plain", 2, 32)]
