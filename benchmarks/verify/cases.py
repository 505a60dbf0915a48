"""The grid, and the inputs of each case."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.config.sampling import SamplingParams
from forerun.kernels.verify import Method, SamplingBatch, sample_drafts
from forerun.kernels.verify.torch_backend.distribution import Options, weigh

VOCABS = (32_000, 151_936)
BATCHES = (1, 8, 64, 256)
SHAPES = ("chain-3", "chain-7", "tree-32", "tree-64")
"""A chain is named by its drafts, and a tree by its nodes, the root included."""
ACCEPTANCES = (0.5, 0.8)
SAMPLINGS = {
    "greedy": SamplingParams(temperature=0),
    "temperature": SamplingParams(temperature=0.7),
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
    "top-p-heavy": SamplingParams(temperature=1, top_p=0.95),
    "top-k-p": SamplingParams(temperature=0.7, top_k=50, top_p=0.9),
}
ZIPF_EXPONENT = 1.2
DENSE_TOP_PROBABILITY = 0.4


@dataclass(frozen=True)
class Case:
    """`match` cases have one-hot drafts, and the other methods dense ones."""

    vocab: int
    batch: int
    shape: str
    sampling: str
    method: Method
    acceptance: float

    @property
    def is_tree(self) -> bool:
        return self.shape.startswith("tree")

    @property
    def num_drafts(self) -> int:
        return int(self.shape.partition("-")[2]) - self.is_tree

    @property
    def params(self) -> SamplingParams:
        return SAMPLINGS[self.sampling]

    @property
    def truncates(self) -> bool:
        return self.params.top_p < 1


def grid(
    vocabs: Sequence[int] = VOCABS,
    batches: Sequence[int] = BATCHES,
    shapes: Sequence[str] = SHAPES,
    acceptances: Sequence[float] = ACCEPTANCES,
) -> list[Case]:
    methods: tuple[Method, ...] = ("match", "rejection", "block")
    axes = itertools.product(vocabs, batches, shapes, SAMPLINGS, methods, acceptances)
    cases = itertools.starmap(Case, axes)
    return [c for c in cases if c.method == "match" or not (c.is_tree or c.sampling == "greedy")]


@dataclass(frozen=True)
class Inputs:
    """What every contender starts from, as `verify` takes it. `parents` is given for chains too."""

    case: Case
    logits: Tensor
    drafts: Tensor
    parents: list[int]
    depth: int
    draft_logits: Tensor | None
    params: SamplingBatch
    positions: Tensor


def make_inputs(case: Case, device: str, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    """Each row is a Zipf law over shuffled ids, whose best logit is set to give the acceptance.

    That is the chance of a node's first child. Its siblings hold the next best tokens.
    """
    generator = torch.Generator().manual_seed(0)
    parents, places, depth = _topology(case)
    order = torch.randperm(case.vocab, generator=generator)
    shifts = torch.randint(case.vocab, (case.batch, case.num_drafts + 1), generator=generator)
    requests = [case.params.model_copy(update={"seed": seed}) for seed in range(case.batch)]
    params = SamplingBatch.from_params(requests, device)
    positions = torch.full((case.batch,), 100, dtype=torch.int32, device=device)

    def rows(falling: Tensor, shifts: Tensor) -> Tensor:
        shuffled = falling[order.argsort()].to(device, dtype).repeat(2)
        return shuffled.unfold(0, case.vocab, 1)[(case.vocab - shifts).to(device)]

    target, draft = _laws(case.vocab, case.sampling, case.method == "match", case.acceptance)
    draft_logits = None
    if case.method == "match":
        choices = torch.tensor(places).repeat(case.batch, 1)
        if case.sampling == "greedy":
            wrong = torch.rand(choices.shape, generator=generator) >= case.acceptance
            choices[wrong & (choices == 0)] = 9
        drafts = ((order[choices] + shifts[:, parents]) % case.vocab).int().to(device)
    else:
        draft_logits = rows(draft, shifts[:, :-1])
        columns = [
            sample_drafts(draft_logits[:, j], params, positions + j, case.method, depth=j)
            for j in range(case.num_drafts)
        ]
        drafts = torch.stack(columns, 1)
    logits = rows(target, shifts)
    return Inputs(case, logits, drafts, parents, depth, draft_logits, params, positions)


def _topology(case: Case) -> tuple[list[int], list[int], int]:
    """Each draft's parent and place among its siblings, and the depth. Trees grow best first."""
    if not case.is_tree:
        return list(range(case.num_drafts)), [0] * case.num_drafts, case.num_drafts
    parents: list[int] = []
    places, depths = [], [0]
    frontier = [(0.0, 0, 0)]
    while len(parents) < case.num_drafts:
        cost, parent, place = heapq.heappop(frontier)
        parents.append(parent)
        places.append(place)
        depths.append(depths[parent] + 1)
        heapq.heappush(frontier, (cost - math.log(0.6), len(parents), 0))
        if place < 3:
            heapq.heappush(frontier, (cost - math.log(0.35), parent, place + 1))
    return parents, places, max(depths)


@functools.cache
def _laws(vocab: int, sampling: str, one_hot: bool, acceptance: float) -> tuple[Tensor, Tensor]:
    """The target's logits by place, and a dense drafter's, which overrates the best token."""
    zipf = 12 - ZIPF_EXPONENT * torch.arange(1, vocab + 1).log()
    options = Options.of(SamplingBatch.from_params([SAMPLINGS[sampling]]), slice(None))

    def law(logits: Tensor) -> Tensor:
        weights = weigh(logits[None], options)[0][0]
        return weights / weights.sum()

    def raise_best(until: Callable[[Tensor], bool]) -> Tensor:
        logits, low, high = zipf.clone(), float(zipf[1]), 20.0
        for _ in range(12):
            logits[0] = middle = (low + high) / 2
            low, high = (low, middle) if until(law(logits)) else (middle, high)
        return logits

    if sampling == "greedy":
        return zipf, zipf
    top = acceptance if one_hot else DENSE_TOP_PROBABILITY
    target = raise_best(lambda p: bool(p[0] >= top))
    p = law(target)
    return target, raise_best(lambda q: bool(q[0] > p[0] and p.minimum(q).sum() <= acceptance))
