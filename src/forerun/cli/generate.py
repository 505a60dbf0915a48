"""`forerun generate`"""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forerun.checkpoints.drafter import default_config
from forerun.checkpoints.target import Target
from forerun.cli.fit import warn_if_unfit
from forerun.cli.options import (
    Device,
    Dtype,
    Imports,
    MaxTokens,
    Model,
    Revision,
    Temperature,
    TopP,
    import_modules,
    load_model,
    require_utf8,
)
from forerun.cli.terminal import printable
from forerun.config import DecodingConfig, SamplingParams, load_decoding_config
from forerun.engine import LLM


def generate(
    model: Model,
    prompt: Annotated[str | None, Argument(help="By default, read from standard input.")] = None,
    drafter: Annotated[
        str | None,
        Option(help="A drafter's folder or hub id. Else the model's MTP layers, else n-grams."),
    ] = None,
    config: Annotated[Path | None, Option(help="A speculative config, YAML or JSON.")] = None,
    imports: Imports = None,
    plain: Annotated[bool, Option("--plain", help="Don't speculate.")] = False,
    raw: Annotated[bool, Option("--raw", help="Don't apply the chat template.")] = False,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    revision: Revision = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Stream an answer to standard output, and its speed to standard error."""
    if plain and (drafter or config):
        raise ValueError("--plain excludes --drafter and --config")
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed
    )
    import_modules(imports)
    settings = None if config is None else load_decoding_config(config)
    if prompt is None:
        if sys.stdin.isatty():
            print("Type a prompt, then Ctrl-D:", file=sys.stderr)
        prompt = sys.stdin.read().removeprefix("\ufeff").strip()
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    require_utf8(prompt, name="the prompt")
    require_utf8(drafter)

    target, tokenizer = load_model(model, dtype, device, revision)
    speculation = None if plain else _choose(target, settings, drafter)
    llm = LLM(target, speculation, tokenizer=tokenizer, max_batch_size=1)
    # In a file a carriage return ends a line; on a terminal it can hide one.
    keep = "\n\t" if sys.stdout.isatty() else "\n\t\r"
    start = time.perf_counter()
    for update in llm.stream(prompt if raw else llm.encode_question(prompt), params):
        print(printable(update.text, keep), end="", flush=True)
    seconds, result = time.perf_counter() - start, update.generation
    print()
    if result.error:
        raise ValueError(result.error)
    print(
        f"{len(result.token_ids)} tokens, {len(result.token_ids) / seconds:.1f} tokens/s, "
        f"{result.stats.tokens_per_step:.2f} tokens per step, {type(llm.worker).__name__}",
        file=sys.stderr,
    )
    warn_if_unfit(llm, result.stats)


def _choose(target: Target, config: DecodingConfig | None, drafter: str | None) -> DecodingConfig:
    if config is None:
        return default_config(target, drafter)
    if drafter is None:
        return config
    return config.model_validate(config.model_dump() | {"speculative_model": drafter})
