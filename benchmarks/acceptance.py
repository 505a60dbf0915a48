"""Tokens per step of n-grams and the example drafters at fixed sizes, and DSpark's calibration."""

from functools import partial
from statistics import fmean
from typing import Any

from benchmarks import demo_model
from benchmarks.demo_model import DSPARK, FIXED, MAX_SEQ_LEN, MTP, tree
from forerun import (
    LLM,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from forerun.cli.measure import stats_by_category
from forerun.distill.calibration import calibration_error, observe
from forerun.distill.prompts import encode

MAX_TOKENS = 128
TREE_15, TREE_31, NO_NGRAMS = tree(15, 4, 6), tree(31, 6, 8), {"use_ngram_grafts": False}
NGRAM_TREE = tree(15, 6, 10)
ABLATED = "DSpark, block of 7, Markov bias zeroed"
SAMPLED = (0.0, 0.7, 1.0)
SETTINGS = {
    "n-gram, 7": (NGramDecodingConfig(**FIXED), [0.0]),
    "n-gram tree of 15, private": (NGramDecodingConfig(**NGRAM_TREE, **FIXED), [0.0]),
    "n-gram tree of 15, public": (
        NGramDecodingConfig(is_public_pool=True, **NGRAM_TREE, **FIXED),
        [0.0],
    ),
    "Eagle, chain of 3": (MTPDecodingConfig(max_draft_len=3, **MTP, **FIXED), SAMPLED),
    "vanilla, 3 (shared weights)": (
        MTPDecodingConfig(max_draft_len=3, use_mtp_vanilla=True, **MTP, **FIXED),
        [0.0],
    ),
    "tree of 15": (MTPDecodingConfig(**TREE_15, **MTP, **FIXED), SAMPLED),
    "tree of 15, no n-grams": (MTPDecodingConfig(**TREE_15, **NO_NGRAMS, **MTP, **FIXED), [0.0]),
    "tree of 31": (MTPDecodingConfig(**TREE_31, **MTP, **FIXED), SAMPLED),
    "DSpark, block of 7": (DSparkDecodingConfig(**DSPARK, **FIXED), [0.0]),
    ABLATED: (DSparkDecodingConfig(**DSPARK, **FIXED), [0.0]),
    "DSpark, tree of 31": (DSparkDecodingConfig(**tree(31, 6, 7), **DSPARK, **FIXED), [0.0]),
}


def eagle3_settings(folder: str) -> dict[str, Any]:
    make = partial(Eagle3DecodingConfig, speculative_model=folder, **FIXED)
    return {
        "EAGLE-3, chain of 3": (make(max_draft_len=3), SAMPLED),
        "EAGLE-3, tree of 15": (make(**TREE_15), [0.0]),
    }


def main() -> None:
    parser = demo_model.parser("acceptance", __doc__)
    parser.add_argument("--only", default="", help="Run the settings whose names begin with this.")
    parser.add_argument("--model", default=demo_model.MODEL, help="Only n-grams suit another.")
    parser.add_argument("--every", type=int, default=1, help="Take only every so many prompts.")
    parser.add_argument("--eagle3", help="A folder from `forerun distill --method eagle3`.")
    arguments = parser.parse_args()
    settings = SETTINGS | (eagle3_settings(arguments.eagle3) if arguments.eagle3 else {})
    plain, prompts = demo_model.load(arguments.prompts, arguments.model)
    prompts = prompts[:: arguments.every]
    encoded = [encode(plain, prompt.question) for prompt in prompts]
    rows = []
    for name, (config, temperatures) in settings.items():
        if not name.startswith(arguments.only):
            continue
        # A public pool meets the prompts one after another, and starts empty.
        batch = 1 if getattr(config, "is_public_pool", False) else len(prompts)
        llm = LLM(plain.target, config, max_batch_size=batch, max_seq_len=MAX_SEQ_LEN)
        if name == ABLATED:
            llm.draft_model.markov_head.markov_w2.register_forward_hook(lambda *call: call[2] * 0)
        for temperature in temperatures:
            params = [
                SamplingParams(temperature=temperature, seed=seed, max_tokens=MAX_TOKENS)
                for seed in range(len(prompts))
            ]
            stats = stats_by_category(prompts, llm.generate(encoded, params))
            row = {category: round(one.tokens_per_step, 3) for category, one in stats.items()}
            rows.append({"name": name, "T": temperature, **row, "mean": fmean(row.values())})
            tokens, steps = zip(*((one.tokens, one.steps) for one in stats.values()), strict=True)
            rows[-1]["all steps"] = sum(tokens) / sum(steps)
            print(rows[-1], flush=True)
        if name == "DSpark, block of 7":
            survival, survived = observe(plain.target, llm.draft_model, encoded, MAX_TOKENS)
            errors = [calibration_error(*pair) for pair in zip(survival.T, survived.T, strict=True)]
            rows.append({"name": "calibration error", "by position": errors, "mean": fmean(errors)})
            print(rows[-1], flush=True)
    demo_model.save("acceptance", rows)


if __name__ == "__main__":
    main()
