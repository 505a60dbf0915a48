"""The ways of decoding that `forerun bench` compares, and the engines that run them."""

from collections.abc import Sequence
from typing import Any

from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.cli.prompts import Prompt
from forerun.config import DecodingConfig, NGramDecodingConfig
from forerun.config.ngram import DEFAULT_NGRAM_TREE

PLAIN = "plain"
CHAT_TEMPLATE_ROOM = 512
TURN_ROOM = 16

NamedConfig = tuple[str, DecodingConfig]


def configs_to_compare(
    target: Target, drafters: Sequence[str], given: Sequence[NamedConfig] = ()
) -> dict[str, DecodingConfig | None]:
    """Plain decoding first. Any `given` configs replace n-grams and the model's own drafter."""
    configs: dict[str, DecodingConfig | None] = {PLAIN: None}
    for name, candidate in [*given, *_candidates(target, drafters, usual=not given)]:
        configs[f"{name} ({len(configs)})" if name in configs else name] = candidate
    return configs


def engine_options(
    target: Target, tokenizer: Any, prompts: Sequence[Prompt], max_tokens: int, batch_size: int
) -> dict[str, Any]:
    """Keywords for an `LLM` that is just large enough, as several are alive at once."""
    longest = max(_most_tokens(tokenizer, prompt) for prompt in prompts)
    max_seq_len = min(longest + max_tokens, target.max_positions)
    return {
        "tokenizer": tokenizer,
        "max_batch_size": batch_size,
        "max_seq_len": max_seq_len,
        "kv_cache_tokens": batch_size * (max_seq_len + 64),
        # The warm-up must not make a timed prompt cheaper.
        "prefix_caching": False,
    }


def _most_tokens(tokenizer: Any, prompt: Prompt) -> int:
    turns = 0 if isinstance(prompt.question, str) else len(prompt.question)
    bare = tokenizer.encode(prompt.text, verbose=False)
    return len(bare) + CHAT_TEMPLATE_ROOM + turns * TURN_ROOM


def _candidates(target: Target, drafters: Sequence[str], usual: bool) -> list[NamedConfig]:
    """N-grams, and each drafter (the model's own too) as a chain and as a tree."""
    candidates: list[NamedConfig] = []
    defaults = [default_config(target, drafter) for drafter in drafters]
    if usual:
        candidates.append(
            ("n-gram", DEFAULT_NGRAM_TREE if target.takes_trees else NGramDecodingConfig())
        )
        defaults.insert(0, default_config(target))
    for config in defaults:
        if not isinstance(config, NGramDecodingConfig):
            options = config.model_dump()
            chain = options | {"use_dynamic_tree": False}
            tree = options | {"use_dynamic_tree": True, "max_draft_len": None}
            candidates.append((f"{options['decoding_type']} chain", config.model_validate(chain)))
            candidates.append((f"{options['decoding_type']} tree", config.model_validate(tree)))
    return [each for each in candidates if target.takes_trees or not each[1].drafts_trees]
