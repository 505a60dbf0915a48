"""An EAGLE-3 folder's greedy chain of 3, in float32: under vLLM's own method, and in our engine."""

from benchmarks import demo_model
from forerun.cli.prompts import read_prompts
from tests.hosts import demo, engines

DEPTH = 3


def compare(folder, token_ids, max_tokens):
    """For vLLM without the plug-in, and then for us: each prompt's tokens and number of steps."""
    longest = max(map(len, token_ids)) + max_tokens + DEPTH + 1
    own = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": DEPTH}
    with engines.running_vllm(
        speculative_config=own,
        per_request_spec_decode_metrics="detailed",
        max_model_len=longest,
        kv_cache_memory_bytes=2**28,
    ) as llm:
        theirs = engines.generate(llm, token_ids, max_tokens=max_tokens)
    config = {"decoding_type": "Eagle3", "speculative_model": str(folder), "max_draft_len": DEPTH}
    ours = engines.generate_ours(config, token_ids, max_tokens=max_tokens)
    return (
        list(zip(engines.tokens_of(theirs), engines.steps_of(theirs), strict=True)),
        [(list(each.token_ids), each.stats.steps) for each in ours],
    )


if __name__ == "__main__":
    parser = demo_model.parser("eagle3_acceptance", __doc__)
    parser.add_argument("drafter")
    parser.add_argument("--every", type=int, default=8, help="Take every n-th prompt.")
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()
    questions = [prompt.text for prompt in read_prompts(options.prompts)[:: options.every]]
    both = compare(options.drafter, demo.encode(questions), options.max_tokens)
    for name, answers in zip(("vLLM", "Forerun"), both, strict=True):
        steps = [count for _, count in answers]
        tokens = sum(len(each) - 1 for each, _ in answers)
        print(f"{name}: {tokens / sum(steps):.3f} tokens per step, in {steps} steps")
    print("The tokens and the steps", "are the same." if both[0] == both[1] else "differ.")
