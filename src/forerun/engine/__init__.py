"""A compact host: continuous batching over a paged KV cache, on transformers' modules."""

from forerun.engine.llm import LLM
from forerun.engine.results import Generation, GenerationStats, StreamUpdate, TokenLogprobs

__all__ = ["LLM", "Generation", "GenerationStats", "StreamUpdate", "TokenLogprobs"]
