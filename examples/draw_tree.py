"""Draws the draft tree of an answer's best step, with the accepted path marked."""

from pathlib import Path

from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.host import RequestUpdate

HEAD = Path(__file__).parent / "drafters" / "smollm2-135m-mtp"

config = MTPDecodingConfig(speculative_model=HEAD, use_dynamic_tree=True, adaptive_draft_len=False)
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", config, max_batch_size=1)
updates: list[RequestUpdate] = []
with llm.watch(updates.append):
    question = llm.encode_question("Why is the sky blue?")
    llm.generate(question, SamplingParams(temperature=0, max_tokens=16))

# The first update is the prefill's. Row 0 of a tree is its root, and draft j is row j + 1.
best = max(range(1, len(updates)), key=lambda index: len(updates[index].new_tokens))
step = updates[best]


def draw(parent: int, indent: str) -> None:
    children = [j for j, row in enumerate(step.parents) if row == parent]
    for j in children:
        branch, gap = ("`- ", "   ") if j == children[-1] else ("|- ", "|  ")
        text = llm.tokenizer.decode(step.drafts[j])
        mark = "  <- accepted" if j + 1 in step.path else ""
        print(f"{indent}{branch}{text!r} {step.survival[j]:.2f}{mark}")
        draw(j + 1, indent + gap)


print(repr(llm.tokenizer.decode([token for one in updates[:best] for token in one.new_tokens])))
draw(0, "")
print("The step emits", repr(llm.tokenizer.decode(step.new_tokens)))
