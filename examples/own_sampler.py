"""The minimal engine on SmolLM2 and the example drafters, with a sampler of its own.

Forerun only drafts here, and accepts as many tokens per step as it does in its own engine.
"""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from minimal_engine import Engine
from safetensors.torch import load_file
from torch import Tensor

from forerun import LLM, DSparkDecodingConfig, MTPDecodingConfig, SamplingParams
from forerun.engine import GenerationStats
from forerun.host import SpecMetadata

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTERS = Path(__file__).parent / "drafters"
QUESTIONS = ["What is 17 + 25? Explain.", "Write a Python function that adds two numbers."]


def read(folder: Path) -> tuple[dict, dict[str, Tensor]]:
    return json.loads((folder / "config.json").read_bytes()), load_file(
        folder / "model.safetensors"
    )


def greedy(step: SpecMetadata, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Accepts a chain's drafts while they are the target's best. Returns tokens and lengths."""
    drafts = step.drafts.tokens
    rows = step.logit_offsets[:-1, None] + torch.arange(drafts.shape[1] + 1)
    best = logits.argmax(1)[rows.clamp(max=len(logits) - 1)]
    return best, 1 + (best[:, :-1] == drafts).cumprod(1).sum(1)


def main() -> None:
    engine = Engine(
        *read(Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.*"])))
    )
    plain = LLM(MODEL, dtype="float32", device="cpu", max_batch_size=1)
    prompts = [plain.encode_question(question) for question in QUESTIONS]
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    for name, kind in [("mtp", MTPDecodingConfig), ("dspark", DSparkDecodingConfig)]:
        folder = DRAFTERS / f"smollm2-135m-{name}"
        config = kind(speculative_model=folder, max_draft_len=3, adaptive_draft_len=False)
        drafter, requests = engine.load_drafter(*read(folder)), [(one, params) for one in prompts]
        tokens, rate = engine.generate(config, drafter, requests, sampler=greedy)

        results = LLM(plain.target, config, max_batch_size=2).generate(prompts, params)
        expected = GenerationStats.total(result.stats for result in results).tokens_per_step
        assert (tokens, rate) == ([result.token_ids for result in results], expected)
        print(f"{name}: {rate:.2f} tokens per step here, and {expected:.2f} in forerun.LLM")


if __name__ == "__main__":
    main()
