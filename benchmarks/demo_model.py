"""What the benchmarks on the demo model share."""

import argparse
import json
from pathlib import Path
from typing import Any

from forerun import LLM
from forerun.cli.options import load_model
from forerun.cli.prompts import Prompt, read_prompts

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MTP = {"speculative_model": str(ROOT / "examples/drafters/smollm2-135m-mtp")}
DSPARK = {"speculative_model": str(ROOT / "examples/drafters/smollm2-135m-dspark")}
FIXED = {"adaptive_draft_len": False}
MAX_SEQ_LEN = 768


def tree(nodes: int, width: int, depth: int) -> dict[str, Any]:
    shape = {"max_total_draft_tokens": nodes, "dynamic_tree_max_topK": width}
    return {"use_dynamic_tree": True, "max_draft_len": depth, **shape}


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    result.add_argument("prompts", type=Path, help="A prompt file, as for forerun bench.")
    return result


def load(prompts: Path, model: str = MODEL) -> tuple[LLM, list[Prompt]]:
    """A plain engine, whose target the others share; and the prompts."""
    target, tokenizer = load_model(model, "bfloat16", None)
    return LLM(target, tokenizer=tokenizer, max_seq_len=MAX_SEQ_LEN), read_prompts(prompts)


def save(name: str, results: Any) -> None:
    (ROOT / "results").mkdir(exist_ok=True)
    (ROOT / "results" / f"{name}.json").write_text(json.dumps(results, indent=1))
