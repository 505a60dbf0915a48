"""What `forerun check` runs: tiny random models, and calls that between them reach every kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from forerun.config import (
    DecodingConfig,
    DSparkDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from forerun.engine import LLM
from forerun.host import Drafts
from forerun.kernels.ngram import ngram_lookup
from forerun.kernels.step import Phase, split_budget
from forerun.kernels.tree import tree_ancestors
from forerun.kernels.verify import Method, SamplingBatch, sample_drafts, verify
from forerun.testing import ToyHost, check_graph_replay, check_same_tokens
from forerun.testing.toy_model import ToyModel
from forerun.workers import DraftingWorker, DraftStep, SpecWorkerBase, get_spec_worker

# Wide enough that programs share a row of logits, and long enough that they share a request's keys.
VOCAB_SIZE = 16_640
PROMPT_LENGTHS = (3, 40, 600)
NEW_TOKENS = 12

_GEOMETRY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
}
HYBRID = "qwen3_5_text"
TINY_MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    HYBRID: {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
    "deepseek_v32": {
        "num_hidden_layers": 1,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "index_n_heads": 8,
        "index_topk": 128,
    },
}
_TREE = MTPDecodingConfig(use_dynamic_tree=True, max_draft_len=3, adaptive_draft_len=False).resolve(
    1
)
TOY_WORKERS: dict[str, tuple[DecodingConfig, Callable[[ToyModel], Any]]] = {
    "n-grams": (NGramDecodingConfig(), lambda model: None),
    "an MTP tree": (_TREE, ToyModel.mtp_drafter),
    "DSpark": (DSparkDecodingConfig(max_draft_len=4), ToyModel.dspark_drafter),
}
_TRUNCATED: dict[str, Any] = {"top_k": 50, "top_p": 0.9}


class _BigramWorker(DraftingWorker):
    """Grows trees from a function of the last token alone, which a shallow model partly follows."""

    def draft(self, step: DraftStep, drafter: Callable[[Tensor], Tensor]) -> Drafts | None:
        if not step.draft_len:
            return None
        return step.tree(drafter(step.accepted.newest), lambda tokens, sources: drafter(tokens))


def run_toy_host(name: str, device: torch.device) -> None:
    host, worker, drafter = _in_toy_host(name, device)
    subject = host.subject(worker, drafter)
    subject.run(worker, *subject.requests())


def check_in_toy_host(name: str, device: torch.device) -> None:
    host, worker, drafter = _in_toy_host(name, device)
    check_same_tokens(host.subject(worker, drafter))
    check_graph_replay(host, worker, drafter)


def _in_toy_host(name: str, device: torch.device) -> tuple[ToyHost, SpecWorkerBase, Any]:
    (config, make_drafter), host = TOY_WORKERS[name], ToyHost(device)
    return host, get_spec_worker(config), make_drafter(host.model)


def run_engine(family: str, device: torch.device) -> None:
    _generate(family, device, torch.bfloat16, speculates=True, graphs=False)


def check_engine(device: torch.device) -> None:
    """Trees in a hybrid, replayed as graphs, give eager steps' tokens; on a CPU, plain steps'."""
    # In 16 bits, two right runs can round a near-tie differently.
    generate, is_gpu = partial(_generate, HYBRID, device, torch.float32), device.type == "cuda"
    expected = generate(speculates=is_gpu, graphs=False)
    if (tokens := generate(speculates=True, graphs=is_gpu)) != expected:
        raise AssertionError(f"the tokens are {tokens}, not {expected}")


@torch.no_grad()
def _generate(
    family: str, device: torch.device, dtype: torch.dtype, *, speculates: bool, graphs: bool
) -> list[list[int]]:
    torch.manual_seed(0)
    options = _GEOMETRY | TINY_MODELS[family] | {"tie_word_embeddings": False}
    config = AutoConfig.for_model(family, vocab_size=VOCAB_SIZE, **options)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # The last token then decides most of the next, and the logits are as peaked as real ones.
    embedding = model.get_input_embeddings().weight.mul_(8).to(device, copy=True)
    head = model.get_output_embeddings().weight.mul_(30).to(device, copy=True)

    def bigram(tokens: Tensor) -> Tensor:
        return F.rms_norm(embedding[tokens.clamp(min=0)], head.shape[1:]) @ head.T

    llm = LLM(
        model,
        _BigramWorker(_TREE) if speculates else None,
        draft_model=bigram if speculates else None,
        device=device,
        max_batch_size=len(PROMPT_LENGTHS),
        prefill_chunk_size=256,
        kv_cache_tokens=_GEOMETRY["max_position_embeddings"],
        cuda_graphs=graphs,
    )
    prompts = [torch.randint(VOCAB_SIZE, (length,)).tolist() for length in PROMPT_LENGTHS]
    params = [
        SamplingParams(seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, **one)
        for one in ({"temperature": 0.7}, _TRUNCATED, {"temperature": 0})
    ]
    results = llm.generate(prompts, params)
    if errors := [result.error for result in results if result.error]:
        raise AssertionError(errors[0])
    if speculates and not any(result.stats.accepted for result in results):
        raise AssertionError("no draft was accepted")
    return [result.token_ids for result in results]


def run_small_kernels(device: torch.device) -> None:
    """Those that a step at fixed sizes doesn't launch."""
    tokens = torch.randint(4, (3, 1500), generator=torch.Generator().manual_seed(0)).to(device)
    slots, nodes = torch.arange(3, device=device), torch.arange(8, device=device)
    ngram_lookup(tokens, slots, slots * 700 + 9, tokens[:, None, :8])
    tree_ancestors((nodes - 1 - tokens[:, :8]).clamp(min=-1), max_depth=7)
    work = torch.tensor([(slot, Phase.DECODE, 9, 9 - slot, 0) for slot in range(3)], device=device)
    split_budget(work, (0.7 + tokens[:, :8] / 10).cumprod(1), width=8, budget=10)


def run_verifier(device: torch.device) -> None:
    """The ratio tests, logprobs, a heavy tail, and a batch large enough to be walked serially."""
    generator = torch.Generator().manual_seed(0)
    rows = (2 * torch.randn(2, 4, 3, VOCAB_SIZE, generator=generator)).to(device, torch.bfloat16)
    target, draft = rows[0], rows[0, :, :2] + rows[1, :, :2] / 4
    options = [{}, {"top_p": 0.95}, _TRUNCATED, {"min_p": 0.1, "logprobs": 3}]
    requests = [SamplingParams(seed=seed, **one) for seed, one in enumerate(options)]
    params, positions = SamplingBatch.from_params(requests, device), torch.arange(4, device=device)
    methods: tuple[Method, ...] = ("rejection", "block")
    for method in methods:
        drafts = [
            sample_drafts(draft[:, depth], params, positions + depth, method, depth=depth)
            for depth in range(2)
        ]
        verify(target, torch.stack(drafts, 1), params, positions, None, draft, method)
    many = target.flatten()[: 128 * 2 * 512].view(128, 2, 512)
    guesses = many[:, :1].argmax(2)
    verify(many, guesses, SamplingBatch(128, device), torch.zeros_like(guesses[:, 0]))
