"""Tokens per step of a trained EAGLE-3 folder's chain of 3: ours, and under speculators' class."""

from collections import defaultdict
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM

import tests.publishers.conftest  # noqa: F401 (it puts speculators on the path)
from benchmarks import demo_model
from benchmarks.acceptance import MAX_TOKENS
from forerun import LLM, Eagle3DecodingConfig, SamplingParams
from forerun.distill.prompts import encode

DEPTH = 3


def load_with_speculators(folder):
    from speculators import SpeculatorModel

    stored = SpeculatorModel.from_pretrained(folder, dtype=torch.float32)
    stored.config.transformer_layer_config._attn_implementation = "eager"
    drafter = type(stored)(stored.config)
    drafter.load_state_dict(stored.state_dict())
    return drafter.eval()


def steps_under_speculators(model, drafter, result):
    """Its training pass feeds each row the true tokens, as the drafts are while they are right."""
    tokens = torch.tensor([result.prompt_token_ids + result.token_ids])
    states = model.model(tokens[:, :-1], output_hidden_states=True).hidden_states
    features = torch.cat([states[index] for index in drafter.target_layer_ids], dim=2).float()
    columns = torch.cat(drafter(features, tokens[:, 1:], tokens[:, 1:] * 0, ttt_steps=DEPTH))
    drafts = (columns if drafter.d2t is None else columns + drafter.d2t[columns]).T
    newest, steps = len(result.prompt_token_ids), 0
    while len(truth := tokens[0, newest + 1 : newest + 1 + DEPTH]):
        newest += 1 + int((drafts[newest - 1, : len(truth)] == truth).cumprod(0).sum())
        steps += 1
    return steps


@torch.no_grad()
def main():
    parser = demo_model.parser("eagle3_acceptance", __doc__)
    parser.add_argument("drafter")
    arguments = parser.parse_args()
    plain, prompts = demo_model.load(arguments.prompts)
    options = {"speculative_model": arguments.drafter, "max_draft_len": DEPTH}
    config = Eagle3DecodingConfig(**options, **demo_model.FIXED)
    llm = LLM(plain.target, config, max_batch_size=len(prompts), max_seq_len=demo_model.MAX_SEQ_LEN)
    encoded = [encode(plain, prompt.question) for prompt in prompts]
    results = llm.generate(encoded, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))

    model = AutoModelForCausalLM.from_pretrained(demo_model.MODEL, dtype=plain.target.dtype)
    drafter, counts = load_with_speculators(arguments.drafter), defaultdict(list)
    for prompt, result in zip(prompts, results, strict=True):
        with torch.compiler.set_stance("force_eager"):
            theirs = steps_under_speculators(model, drafter, result)
        counts[prompt.category].append((result.stats.tokens, result.stats.steps, theirs))
    totals = {category: torch.tensor(rows).sum(0).tolist() for category, rows in counts.items()}
    for column, name in enumerate(["Forerun", "speculators"], start=1):
        row = {category: round(each[0] / each[column], 3) for category, each in totals.items()}
        print(name, row, f"mean {fmean(row.values()):.3f}")


if __name__ == "__main__":
    main()
