"""Every lossless way to verify a case, from raw logits to tokens.

A contender prepares whatever an engine would have ready before the step, untimed, and returns
the step. The step returns its count of accepted drafts, plus `bonus`, for each request.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.verify import peer_files
from benchmarks.verify.cases import Case, Inputs
from forerun.kernels.verify import verify

Step = Callable[[], Tensor]
OURS = "forerun"


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Inputs], Step]
    serves: Callable[[Case], bool]
    bonus: int = 0
    needs_nvcc: bool = False


def _peer(module: str) -> Any:
    peer_files.activate()
    return importlib.import_module(module)


def _sglang(module: str) -> Any:
    return _peer(f"sglang.kernels.ops.speculative.{module}")


def forerun(inputs: Inputs) -> Step:
    case, parents = inputs.case, None
    if case.is_tree:
        parents = inputs.drafts.new_tensor([inputs.parents] * case.batch)
    arguments = (inputs.logits, inputs.drafts, inputs.params, inputs.positions, parents)
    return lambda: (
        verify(*arguments, inputs.draft_logits, case.method, max_depth=inputs.depth).lengths
    )


def _candidates(inputs: Inputs) -> Tensor:
    """[B, N+1]: the peers put the root's own token before the drafts."""
    return torch.nn.functional.pad(inputs.drafts, (1, 0)).long()


class _Vllm:
    """Model Runner V2's metadata, and its sampler's processing of the logits."""

    def __init__(self, inputs: Inputs) -> None:
        self.gumbel = _peer("vllm.v1.worker.gpu.sample.gumbel")
        self.truncate = _peer("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton
        self.case, self.logits = inputs.case, inputs.logits.flatten(0, 1)
        params, (batch, nodes) = self.case.params, inputs.logits.shape[:2]
        with inputs.logits.device:
            self.requests = torch.arange(batch, dtype=torch.int32)
            self.request_of_row = self.requests.repeat_interleave(nodes)
            self.node_of_row = torch.arange(nodes, dtype=torch.int32).repeat(batch)
            self.offsets = torch.arange(batch + 1, dtype=torch.int32) * nodes
            self.temperature = torch.full((batch,), float(params.temperature))
            self.top_k = torch.full((batch * nodes,), params.top_k).int() if params.top_k else None
            self.top_p = torch.full((batch * nodes,), params.top_p)
        self.positions, self.seeds = self.node_of_row.long() + 100, self.requests.long()

    def processed(self) -> Tensor:
        if self.case.sampling == "greedy":
            return self.logits
        logits = self.logits.float()
        self.gumbel.apply_temperature(logits, self.request_of_row, self.temperature)
        if not self.case.truncates:
            return logits
        return self.truncate(logits, self.top_k, self.top_p, has_topp_only_rows=self.top_k is None)


def vllm_rejection(inputs: Inputs) -> Step:
    sample = _peer("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils").rejection_sample
    vllm, case = _Vllm(inputs), inputs.case
    arguments: list[object] = [
        inputs.draft_logits,
        _candidates(inputs).flatten().int(),
        vllm.offsets,
    ]
    arguments += (vllm.positions, vllm.requests, vllm.request_of_row, vllm.node_of_row)
    arguments += (vllm.temperature, vllm.seeds, case.num_drafts)
    block = case.method == "block"
    return lambda: sample(vllm.processed(), *arguments, use_block_verification=block)[1]


def sglang_blockwise(inputs: Inputs) -> Step:
    kernels, case = _sglang("dspark.blockwise_rejection"), inputs.case
    temperatures = inputs.params.temperature
    step = functools.partial(
        kernels.blockwise_rejection_triton,
        candidates=_candidates(inputs),
        target_logits=inputs.logits.view(-1, case.vocab),
        draft_logits=inputs.draft_logits,
        target_temperatures=temperatures,
        draft_temperatures=temperatures,
        noise=kernels.make_rejection_noise(1, inputs.logits.device),
    )
    return lambda: step()[0]


def _sglang_tree(inputs: Inputs) -> tuple[Tensor, ...]:
    """The three outputs and four inputs that SGLang's tree kernels start with."""
    batch, nodes = inputs.logits.shape[:2]
    first_child, next_sibling = [-1] * nodes, [-1] * nodes
    for node, parent in reversed(list(enumerate(inputs.parents, 1))):
        next_sibling[node], first_child[parent] = first_child[parent], node
    with inputs.logits.device:
        return (
            torch.zeros(batch * nodes, dtype=torch.int32),
            torch.full((batch, inputs.depth + 1), -1, dtype=torch.int32),
            torch.zeros(batch, dtype=torch.int32),
            _candidates(inputs),
            torch.arange(batch * nodes).view(batch, nodes),
            torch.tensor([first_child] * batch),
            torch.tensor([next_sibling] * batch),
        )


def draw_and_walk(prepare_draw: Callable[[Inputs], Step], in_cuda: bool, inputs: Inputs) -> Step:
    """One token from every row, by the fastest sampler at hand, then SGLang's greedy walk."""
    draw, tree = prepare_draw(inputs), _sglang_tree(inputs)
    if in_cuda:
        walk = _sglang("tree").verify_tree_greedy
    else:
        walk = _sglang("spec_tree").verify_tree_greedy_triton

    def step() -> Tensor:
        walk(*tree, draw().view(inputs.case.batch, -1).long())
        return tree[2]

    return step


def torch_argmax(inputs: Inputs) -> Step:
    return lambda: inputs.logits.argmax(2)


def sglang_argmax(inputs: Inputs) -> Step:
    row_argmax, logits = _sglang("row_argmax").row_argmax, inputs.logits.flatten(0, 1)
    return lambda: row_argmax(logits.float())


def vllm_gumbel(inputs: Inputs) -> Step:
    vllm = _Vllm(inputs)
    arguments = (vllm.request_of_row, vllm.temperature, vllm.seeds, vllm.positions)
    sample = functools.partial(vllm.gumbel.gumbel_sample, is_drafting=False)
    if inputs.case.truncates:
        return lambda: sample(vllm.processed(), *arguments, apply_temperature=False)
    return lambda: sample(vllm.logits, *arguments, apply_temperature=True)


def _flashinfer_noise(inputs: Inputs) -> dict[str, Tensor]:
    """As tensors, which graph capture needs."""
    return {name: inputs.positions.new_ones(1).long() for name in ("seed", "offset")}


def flashinfer_draw(inputs: Inputs) -> Step:
    kernels, params = _peer("flashinfer.sampling"), inputs.case.params
    logits, noise = inputs.logits.flatten(0, 1), _flashinfer_noise(inputs)

    def draw() -> Tensor:
        if params.top_k:
            scaled = logits / params.temperature
            return kernels.top_k_top_p_sampling_from_logits(
                scaled, params.top_k, params.top_p, **noise
            )
        probabilities = kernels.softmax(logits, params.temperature)
        if params.top_p < 1:
            return kernels.top_p_sampling_from_probs(probabilities, params.top_p, **noise)
        return kernels.sampling_from_probs(probabilities, **noise)

    return draw


def flashinfer_cake(inputs: Inputs) -> Step:
    softmax, params = _peer("flashinfer.sampling").softmax, inputs.case.params
    sample = _peer("flashinfer.cake_sampling").top_k_top_p_sampling_from_probs
    logits, noise = inputs.logits.flatten(0, 1), {"philox_seed": 1, "philox_offset": 0}
    return lambda: sample(softmax(logits, params.temperature), params.top_k, params.top_p, **noise)


def _probabilities(logits: Tensor, case: Case) -> Tensor:
    kernels, params = _peer("flashinfer.sampling"), case.params
    rows = kernels.softmax(logits.flatten(0, 1), params.temperature)
    if params.top_k:
        rows = kernels.top_k_renorm_probs(rows, params.top_k)
    if params.top_p < 1:
        rows = kernels.top_p_renorm_probs(rows, params.top_p)
    return rows.view(logits.shape)


def _draft_probabilities(inputs: Inputs) -> Tensor:
    """Untimed: an engine that verifies from probabilities keeps those that it drafted from."""
    if inputs.draft_logits is not None:
        return _probabilities(inputs.draft_logits, inputs.case)
    zeros = torch.zeros_like(inputs.logits[:, 1:], dtype=torch.float32)
    return zeros.scatter_(2, inputs.drafts.long()[..., None], 1)


def flashinfer_chain(inputs: Inputs) -> Step:
    sample = _peer("flashinfer.sampling").chain_speculative_sampling
    q, noise = _draft_probabilities(inputs), _flashinfer_noise(inputs)
    return lambda: sample(q, inputs.drafts, _probabilities(inputs.logits, inputs.case), **noise)[2]


def sglang_from_probabilities(inputs: Inputs) -> Step:
    """The sampled-tree kernel for one-hot drafts, and the chain kernel for dense ones."""
    case, tree = inputs.case, _sglang_tree(inputs)
    coins = torch.rand(tree[3].shape, device=inputs.logits.device)
    arguments = (*tree, coins, torch.rand_like(coins[:, 0]).contiguous())
    if inputs.draft_logits is None:
        sample, q = _sglang("sampling").tree_speculative_sampling_target_only, None
    else:
        kernel = _sglang("reject_sampling").chain_speculative_sampling_triton
        sample = functools.partial(kernel, block_verification=case.method == "block")
        q = _draft_probabilities(inputs)

    def step() -> Tensor:
        p = _probabilities(inputs.logits, case)
        sample(*arguments, p, torch.zeros_like(p) if q is None else q, 1.0, 1.0, True)
        return tree[2]

    return step


def _walkers(
    name: str, draw: Callable[[Inputs], Step], *samplings: str, needs_nvcc: bool = False
) -> list[Contender]:
    return [
        Contender(
            f"{name} + sglang {walk}",
            functools.partial(draw_and_walk, draw, in_cuda),
            lambda case: case.method == "match" and case.sampling in samplings,
            needs_nvcc=needs_nvcc or in_cuda,
        )
        for walk, in_cuda in (("walk", False), ("CUDA walk", True))
    ]


def _is_sampled_chain(case: Case) -> bool:
    return case.sampling != "greedy" and not case.is_tree and case.method != "block"


_SAMPLED = ("temperature", "top-p", "top-p-heavy", "top-k-p")
CONTENDERS = (
    Contender(OURS, forerun, lambda case: True, bonus=1),
    Contender("vllm v2", vllm_rejection, lambda case: not case.is_tree, bonus=1),
    Contender(
        "sglang blockwise", sglang_blockwise, lambda c: _is_sampled_chain(c) and not c.truncates
    ),
    Contender(
        "sglang", sglang_from_probabilities, lambda c: c.sampling != "greedy", needs_nvcc=True
    ),
    Contender("flashinfer chain", flashinfer_chain, _is_sampled_chain, needs_nvcc=True),
    *_walkers("torch argmax", torch_argmax, "greedy"),
    *_walkers("sglang argmax", sglang_argmax, "greedy"),
    *_walkers("vllm gumbel", vllm_gumbel, "greedy", *_SAMPLED),
    *_walkers("flashinfer", flashinfer_draw, *_SAMPLED, needs_nvcc=True),
    *_walkers("flashinfer cake", flashinfer_cake, "top-k-p", needs_nvcc=True),
)


def contenders_for(case: Case, nvcc: bool) -> list[Contender]:
    """`nvcc` admits the peers that are written in CUDA, which take minutes to build."""
    return [c for c in CONTENDERS if c.serves(case) and (nvcc or not c.needs_nvcc)]


def attempt(measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A contender's measurements, or why it failed. One failure must not end the run."""
    try:
        return measure()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}
