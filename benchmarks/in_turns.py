"""Timing the variants of one serving engine in turns, so that drift hits all alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from forerun.cli.prompts import Prompt

BATCH_SIZES = (1, 8)

Answer = Callable[[list[Prompt], int, Counter[str]], None]
"""Answers a batch with up to that many tokens each, and adds its "tokens", "steps" and "seconds" to
the total. "interpreted" is for seconds that it keeps off the clock."""


def compare(answers: Mapping[str, Answer], prompts: list[Prompt], max_tokens: int) -> None:
    """Prints each one's speed, beside that of the one called "plain"."""
    for size in BATCH_SIZES:
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for answer in answers.values():
            answer([Prompt("Count to ten.")] * size, 6, Counter())
        for first in range(0, len(prompts) - size + 1, size):
            for name, answer in answers.items():
                answer(prompts[first:][:size], max_tokens, totals[name])
        speeds = {name: total["tokens"] / total["seconds"] for name, total in totals.items()}
        for name, speed in speeds.items():
            total = totals[name]
            hidden = total["interpreted"] and f", and {total['interpreted']:.1f} s off the clock"
            print(
                f"batch {size}, {name}: {speed:.1f} tokens/s, {speed / speeds['plain']:.2f}x; "
                f"{total['tokens']} tokens in {total['steps']} steps{hidden or ''}",
                flush=True,
            )
