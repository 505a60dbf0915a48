"""The demo model, quantised by each library: its memory, its output and the gain from drafts."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

from benchmarks.demo_model import FIXED, MODEL, MTP
from benchmarks.loaded import QUESTIONS
from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.checkpoints.target import Target
from forerun.models.quantised import stored_parts

TOKENS = 32
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
load = partial(AutoModelForCausalLM.from_pretrained, device_map="cpu")


def save_with(options: Any, source: Any, folder: Path) -> None:
    load(source, quantization_config=options).save_pretrained(folder)


def save_torchao(source: Any, folder: Path) -> None:
    from torchao.quantization import Int8WeightOnlyConfig  # `make test-torchao` installs it

    save_with(TorchAoConfig(Int8WeightOnlyConfig()), source, folder)


@torch.no_grad()
def save_compressed(scheme: str, source: Any, folder: Path) -> None:
    """Rounds to the nearest value, in one of compressed-tensors' presets with a scale per row."""
    model = load(source)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            lowest, highest = module.weight.aminmax(dim=1, keepdim=True)
            scales, _ = calculate_qparams(lowest, highest, module.quantization_scheme.weights)
            module.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
FORMATS: dict[str, Callable[[Any, Path], None]] = {
    "bfloat16": partial(save_with, None),
    "torchao int8": save_torchao,
    "bitsandbytes NF4": partial(save_with, BitsAndBytesConfig(**NF4)),
    "compressed-tensors FP8": partial(save_compressed, "FP8_DYNAMIC"),
}


def weight_bytes(model: Any) -> int:
    """Scales included, which bitsandbytes keeps beside its weights."""
    weights = list(model.parameters())
    scales = [each.quant_state.absmax for each in weights if hasattr(each, "quant_state")]
    return sum(part.nbytes for each in weights + scales for part in stored_parts(each))


class Case(NamedTuple):
    record: dict[str, Any]
    engines: dict[str, LLM]


def prepare(name: str, prompts: list[list[int]], folder: Path) -> Case:
    """Loads one format by name, and compares outputs, which also warms the engines up."""
    FORMATS[name](MODEL, folder)
    target, theirs = Target(folder, device="cpu"), load(folder)
    engine = partial(LLM, target, max_seq_len=256, max_batch_size=1, prefix_caching=False)
    engines = {"plain": engine(), "mtp": engine(MTPDecodingConfig(max_draft_len=3, **MTP, **FIXED))}
    plain, drafted = (llm.generate(prompts, GREEDY) for llm in engines.values())
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [
        theirs.generate(torch.tensor([each]), **options)[0, len(each) :] for each in prompts
    ]

    def shared(tokens: Any, others: Any) -> int:
        return int((torch.as_tensor(tokens) == torch.as_tensor(others)).cumprod(0).sum())

    record = {
        "format": name,
        "weights_mb": round(weight_bytes(target.model) / 1e6),
        "mtp_as_plain": [
            shared(a.token_ids, b.token_ids) for a, b in zip(drafted, plain, strict=True)
        ],
        "plain_as_generate": [shared(a.token_ids, b) for a, b in zip(plain, expected, strict=True)],
        "tokens_per_step": round(
            len(prompts) * (TOKENS - 1) / sum(result.stats.steps for result in drafted), 2
        ),
    }
    return Case(record, engines)


def measure(case: Case, prompts: list[list[int]]) -> dict[str, Any]:
    """Tokens per second, prefill included. The engines take turns, as the machine drifts."""
    seconds = dict.fromkeys(case.engines, 0.0)
    for prompt in prompts:
        for label, llm in case.engines.items():
            start = time.perf_counter()
            llm.generate([prompt], GREEDY)
            seconds[label] += time.perf_counter() - start
    return case.record | {key: round(len(prompts) * TOKENS / s, 1) for key, s in seconds.items()}


def chat_prompts() -> Iterator[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        yield tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    prompts = list(chat_prompts())
    for name in FORMATS:
        with TemporaryDirectory() as folder:
            print(json.dumps(measure(prepare(name, prompts, Path(folder)), prompts)), flush=True)
