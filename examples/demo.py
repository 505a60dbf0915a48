"""Streams an answer with speculation, then times the same answer without it."""

import sys
import time
from pathlib import Path

from forerun import LLM, DSparkDecodingConfig, SamplingParams
from forerun.engine import Generation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = Path(__file__).parent / "drafters" / "smollm2-135m-dspark"
QUESTION = "Write a Python function that merges two sorted lists."


def answer(llm: LLM, question: str, show: bool) -> tuple[Generation, float]:
    """The answer, and its tokens per second."""
    llm.generate("Warm up.", SamplingParams(temperature=0, max_tokens=24))
    params = SamplingParams(temperature=0, max_tokens=160)
    start = time.perf_counter()
    for update in llm.stream(llm.encode_question(question), params):
        print(update.text if show else "", end="", flush=True)
    return update.generation, len(update.generation.token_ids) / (time.perf_counter() - start)


def main() -> None:
    question = " ".join(sys.argv[1:]) or QUESTION
    config = DSparkDecodingConfig(speculative_model=DRAFTER, use_dynamic_tree=True)
    speculative = LLM(MODEL, config, max_batch_size=1)
    plain = LLM(speculative.target, tokenizer=speculative.tokenizer, max_batch_size=1)

    print(f"\n> {question}\n")
    fast, fast_rate = answer(speculative, question, show=True)
    slow, slow_rate = answer(plain, question, show=False)
    print(f"\n\n{'':12}{'tokens/step':>12}{'tokens/s':>10}")
    for name, result, rate in [("plain", slow, slow_rate), ("speculative", fast, fast_rate)]:
        print(f"{name:12}{result.stats.tokens_per_step:12.2f}{rate:10.1f}")
    print(f"\nSpeculation is {fast_rate / slow_rate:.2f} times as fast.")
    pairs = enumerate(zip(fast.token_ids, slow.token_ids, strict=False))
    if divergence := [index for index, (ours, theirs) in pairs if ours != theirs]:
        print(f"The first {divergence[0]} tokens are the same. Then bfloat16 flips a near-tie:")
        print("see docs/lossless.md.")
    else:
        print("The answers are the same.")


if __name__ == "__main__":
    main()
