"""What a loaded model costs on a CPU: `memory MODEL`, or `hf_generate MODEL` beside `generate`."""

import argparse
import time
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, NGramDecodingConfig, SamplingParams, hf_generate

QUESTIONS = (
    "Write a Python function that reverses a string.",
    "Explain why the sky is blue.",
    "List five fruits and their colours.",
)
TOKENS = 64


def memory(name: str) -> None:
    llm = LLM(name, NGramDecodingConfig(), device="cpu")
    llm.generate(QUESTIONS[0], SamplingParams(temperature=0, max_tokens=8))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    for label, key in [("resident", "VmRSS"), ("peak", "VmHWM")]:
        print(f"{label}: {int(status[key].split()[0]) * 1024 / 1e9:.2f} GB")


def beside_generate(name: str) -> None:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    loops = {"generate": None, "hf_generate": hf_generate(NGramDecodingConfig())}

    def seconds(question: str, tokens: int, loop: Any) -> float:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        start = time.perf_counter()
        model.generate(**inputs, **lengths, do_sample=False, custom_generate=loop)
        return time.perf_counter() - start

    for label, loop in loops.items():
        first = seconds("Hello", 16, loop)
        rate = TOKENS * len(QUESTIONS) / sum(seconds(each, TOKENS, loop) for each in QUESTIONS)
        print(f"{label}: {rate:.1f} tokens/s, after a first call of {first:.1f} s")


if __name__ == "__main__":
    measures = {"memory": memory, "hf_generate": beside_generate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments.model)
