"""The demo model, quantised by each library: its memory, its output and the gain from drafts."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

from benchmarks.demo_model import FIXED, MODEL, MTP
from benchmarks.loaded import QUESTIONS, TOKENS
from forerun import LLM, MTPDecodingConfig, SamplingParams
from forerun.checkpoints.target import Target
from forerun.models.quantised import is_dense, stored_parts

load = partial(AutoModelForCausalLM.from_pretrained, device_map="cpu")


def save_with(options: Any, source: Any, folder: Path) -> None:
    load(source, quantization_config=options).save_pretrained(folder)


def save_torchao(source: Any, folder: Path) -> None:
    from torchao.quantization import Int8WeightOnlyConfig  # `make test-torchao` installs it

    save_with(TorchAoConfig(Int8WeightOnlyConfig()), source, folder)


@torch.no_grad()
def save_compressed(scheme: str, source: Any, folder: Path, activations: bool = True) -> None:
    """Rounds to the nearest value, in one of compressed-tensors' presets with a scale per row."""
    model = load(source)
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    if not activations:
        config.config_groups[scheme].input_activations = None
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
    "unquantised": partial(save_with, None),
    "torchao int8": save_torchao,
    "bitsandbytes NF4": partial(save_with, BitsAndBytesConfig(**NF4)),
    "compressed-tensors FP8": partial(save_compressed, "FP8_DYNAMIC"),
    "compressed-tensors FP8 weights": partial(save_compressed, "FP8_DYNAMIC", activations=False),
}


def weight_bytes(model: Any) -> int:
    """Scales included, which bitsandbytes keeps beside its weights."""
    weights = list(model.parameters())
    scales = [each.quant_state.absmax for each in weights if hasattr(each, "quant_state")]
    return sum(part.nbytes for each in weights + scales for part in stored_parts(each))


def measure(name: str, prompts: list[list[int]], folder: Path, dtype: str) -> dict[str, Any]:
    """Loads one format by name. Tokens per second include the prefill."""
    FORMATS[name](MODEL, folder)
    target, theirs = Target(folder, dtype, "cpu"), load(folder, dtype=dtype)
    for weight in filter(is_dense, theirs.parameters()):  # bitsandbytes' loader ignores the dtype
        weight.data = weight.data.to(target.dtype)
    engine = partial(LLM, target, max_seq_len=256, max_batch_size=1, prefix_caching=False)
    steps: list[int] = []

    def generate(prompt: list[int], tokens: int) -> list[int]:
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        # With no mask, the template's end-of-turn tokens would be taken for padding.
        ids = torch.tensor([prompt])
        output = theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[0, len(prompt) :].tolist()

    def decode(llm: LLM, prompt: list[int], tokens: int) -> list[int]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        (result,) = llm.generate([prompt], params)
        if result.stats.drafted and tokens == TOKENS:
            steps.append(result.stats.steps)
        return result.token_ids

    runs: dict[str, Callable[[list[int], int], list[int]]] = {
        "generate": generate,
        "plain": partial(decode, engine()),
        "mtp": partial(decode, engine(MTPDecodingConfig(max_draft_len=3, **MTP, **FIXED))),
    }
    for run in runs.values():
        run(prompts[0], 6)
    seconds = dict.fromkeys(runs, 0.0)
    outputs: dict[str, list[list[int]]] = {label: [] for label in runs}
    # They take turns, as the machine drifts.
    for prompt in prompts:
        for label, run in runs.items():
            start = time.perf_counter()
            outputs[label].append(run(prompt, TOKENS))
            seconds[label] += time.perf_counter() - start

    def shared(first: str, second: str) -> list[int]:
        """For each prompt, the tokens before the first difference."""
        same = torch.tensor(outputs[first]) == torch.tensor(outputs[second])
        return same.cumprod(1).sum(1).tolist()

    return {
        "format": name,
        "weights_mb": round(weight_bytes(target.model) / 1e6),
        "mtp_as_plain": shared("mtp", "plain"),
        "plain_as_generate": shared("plain", "generate"),
        "tokens_per_step": round(len(prompts) * (TOKENS - 1) / sum(steps), 2),
    } | {label: round(len(prompts) * TOKENS / each, 1) for label, each in seconds.items()}


def chat_prompts() -> Iterator[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        yield tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16", help="Of all that isn't quantised.")
    dtype, prompts = parser.parse_args().dtype, list(chat_prompts())
    for name in FORMATS:
        with TemporaryDirectory() as folder:
            print(json.dumps(measure(name, prompts, Path(folder), dtype)), flush=True)
