"""Draws the draft tree of an answer's best step, with the accepted path marked."""

from pathlib import Path

from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.host import WorkerOutput

HEAD = Path(__file__).parent / "drafters" / "smollm2-135m-mtp"

config = MTPDecodingConfig(speculative_model=HEAD, use_dynamic_tree=True, adaptive_draft_len=False)
llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", config, max_batch_size=1)
outputs: list[WorkerOutput] = []
llm.worker.register_forward_hook(lambda worker, inputs, output: outputs.append(output))
llm.generate(
    llm.encode_question("Why is the sky blue?"), SamplingParams(temperature=0, max_tokens=16)
)

# The first output is the prefill's. Row 0 of a tree is its root, and draft j is row j + 1.
best = max(range(1, len(outputs)), key=lambda index: int(outputs[index].new_tokens_lens))
earlier, step = outputs[:best], outputs[best]
drafts, path = step.verified_drafts, step.path[0].tolist()
emitted = [token for output in earlier for token in output.new_tokens[0].tolist() if token >= 0]


def draw(parent: int, indent: str) -> None:
    children = [j for j, row in enumerate(drafts.parents[0].tolist()) if row == parent]
    for j in children:
        branch, gap = ("`- ", "   ") if j == children[-1] else ("|- ", "|  ")
        text = llm.tokenizer.decode(drafts.tokens[0, j])
        mark = "  <- accepted" if j + 1 in path else ""
        print(f"{indent}{branch}{text!r} {drafts.survival[0, j]:.2f}{mark}")
        draw(j + 1, indent + gap)


print(repr(llm.tokenizer.decode(emitted)))
draw(0, "")
print("The step emits", repr(llm.tokenizer.decode(step.new_tokens[0, : step.new_tokens_lens[0]])))
