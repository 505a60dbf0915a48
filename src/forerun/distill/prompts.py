"""The prompts to distil on: the user's, and more that the model writes itself."""

import random
import warnings
from collections.abc import Mapping, Sequence

from forerun.config import SamplingParams
from forerun.engine import LLM

Question = str | Sequence[Mapping[str, str]]
"""One turn of the user's, or a conversation that ends with one."""

MAX_WRITTEN_TOKENS = 64

# The model completes these as the user's turn. They spread its prompts over chat, code and sums.
OPENINGS = (
    *("What", "How", "Why", "Which", "Who", "When", "Is", "Can you", "I'm", "I need", "My"),
    *("Explain", "Describe", "Compare", "Discuss", "Suggest", "List", "Tell me", "Give me"),
    *("Write", "Write a story", "Write an email", "Create", "Draft", "Imagine", "Pretend"),
    *("You are", "Summarize", "Rewrite", "Please", "Consider", "Given", "Suppose", "In"),
    *("If", "A", "There are", "Solve", "Find the", "Calculate", "How many"),
    *("Write a function", "Write a function to", "Write a function that", "Write a program"),
    *("Write a Python function to", "Write a Python function that", "Write a Python"),
    *("Implement", "Implement a function", "Create a function", "Given a list", "Given a string"),
    *("Complete this function:\n```python\ndef", "Fix this code:\n```python\n"),
    "Finish the code.\n```python\nfrom typing import",
    "Here is a function with a docstring. Fill in its body.\n```python\ndef",
)


def text_of(question: Question) -> str:
    if isinstance(question, str):
        return question
    return "\n\n".join(turn["content"] for turn in question)


def encode(llm: LLM, question: Question) -> list[int]:
    """The token ids under the chat template, or those of the bare text if there is none."""
    if isinstance(question, str) or llm.tokenizer.chat_template is None:
        return llm.encode_question(text_of(question))
    return llm.encode_chat(question)


def which_fit(llm: LLM, questions: Sequence[Question], limit: int) -> list[bool]:
    """Whether each has at most `limit` tokens. A warning counts those that don't."""
    lengths = [len(encode(llm, question)) for question in questions]
    if min(lengths, default=0) > limit:
        raise ValueError(f"the shortest prompt has {min(lengths)} tokens; the limit is {limit}")
    if skipped := sum(length > limit for length in lengths):
        warnings.warn(
            f"skipped {skipped} of {len(lengths)} prompts, which have over {limit} tokens",
            stacklevel=2,
        )
    return [length <= limit for length in lengths]


def write_prompts(llm: LLM, seeds: Sequence[int]) -> list[str]:
    """Has the model write one prompt for each seed."""
    tokenizer = llm.tokenizer
    openings = [random.Random(seed).choice(OPENINGS) for seed in seeds]
    if tokenizer.chat_template is None:
        return openings
    marker = "\x00"
    turn = tokenizer.apply_chat_template([{"role": "user", "content": marker}], tokenize=False)
    lead = turn.partition(marker)[0]
    results = llm.generate(
        [tokenizer.encode(lead + opening, add_special_tokens=False) for opening in openings],
        [SamplingParams(min_p=0.02, seed=seed, max_tokens=MAX_WRITTEN_TOKENS) for seed in seeds],
    )
    return [opening + result.text for opening, result in zip(openings, results, strict=True)]
