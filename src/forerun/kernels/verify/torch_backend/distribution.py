"""From a row of logits to a token. The target and the drafter share all of it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.kernels.verify.batch import Feature, FloatField, IntField, SamplingBatch
from forerun.kernels.verify.noise import BLOCK
from forerun.kernels.verify.torch_backend.truncation import last_rank_kept, ranks
from forerun.kernels.verify.types import DraftVocab

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Options:
    """The sampling options of R rows. Each field reads as [R, 1]."""

    features: Feature
    floats: Tensor
    ints: Tensor

    @classmethod
    def of(cls, params: SamplingBatch, slots: Tensor | slice) -> Self:
        return cls(params.features, params.floats[:, slots, None], params.ints[:, slots, None])

    def repeated(self, times: int) -> "Options":
        """The options for `times` consecutive rows of each request."""
        floats, ints = (table.expand(-1, -1, times) for table in (self.floats, self.ints))
        return Options(self.features, floats.flatten(1)[..., None], ints.flatten(1)[..., None])

    def __getitem__(self, field: FloatField | IntField) -> Tensor:
        return (self.floats if isinstance(field, FloatField) else self.ints)[field.value]

    @property
    def key(self) -> Tensor:
        return self[IntField.KEY]

    @property
    def greedy(self) -> Tensor:
        return self[FloatField.TEMPERATURE] == 0


def draft_rows(logits: Tensor, vocab: DraftVocab | None) -> Tensor:
    """Draft logits [R, Vd] by target id, with -inf for tokens that the drafter lacks."""
    if vocab is None:
        return logits
    rows = logits.new_full((len(logits), vocab.vocab_size), -math.inf)
    ids = vocab.target_ids.expand(len(logits), -1)
    return rows.scatter_(1, ids, logits[:, : ids.shape[1]])


def weigh(logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Applies temperature, top-k, top-p and min-p to `logits`, [R, V].

    Returns:
        Weights, [R, V] float32, of which the best is 1; a greedy row's are 0 but for ties with
        its best. And which rows are bad, [R]; their weights mean nothing.
    """
    if logits.dtype == torch.float64:
        logits = logits.float()
    weights = logits.to(torch.float32, copy=True)
    best = weights.amax(1, keepdim=True)
    scale = (LOG2_E / options[FloatField.TEMPERATURE]).clamp_(max=torch.finfo(torch.float32).max)
    weights.sub_(best).mul_(scale).exp2_()

    if options.features & (Feature.TOP_K | Feature.TOP_P):
        rank, width = ranks(logits)
        if Feature.TOP_K in options.features:
            top_k = options[IntField.TOP_K].double()
            ones = top_k.new_ones(()).expand(rank.shape)
            goal = top_k.masked_fill_(top_k == 0, math.inf)
            weights.mul_(rank <= last_rank_kept(rank, width, ones, goal))
        if Feature.TOP_P in options.features:
            top_p, mass = options[FloatField.TOP_P], weights.double().nan_to_num_(0)
            goal = (top_p * mass.sum(1, keepdim=True)).clamp_(min=1)
            last = last_rank_kept(rank, width, mass, goal)
            weights.mul_(rank <= last.masked_fill_(top_p >= 1, 2**width))
    if Feature.MIN_P in options.features:
        weights.mul_(weights >= options[FloatField.MIN_P])
    return weights, _not_finite(best[:, 0])


def race(weights: Tensor, clocks: Tensor, greedy: Tensor) -> Tensor:
    """Draws [R] tokens in proportion to `weights` [R, V], or the first best where `greedy`."""
    blocks = _in_blocks(weights, 0)
    totals = blocks.sum(2)
    # A greedy row's weights are 0 or 1, so with equal clocks its first 1 wins.
    clocks = clocks.masked_fill(greedy, 1)
    totals = torch.where(greedy, totals.clamp(max=1), totals)
    block = totals.div_(clocks[:, BLOCK:]).argmax(1)
    lane = _block_of(blocks, block).div_(clocks[:, : blocks.shape[2]]).argmax(1)
    return lane.add_(block, alpha=BLOCK)


def draw(logits: Tensor, options: Options | None, clocks: Tensor | None) -> tuple[Tensor, Tensor]:
    """One token, [R], from each row of `logits` [R, V], and which rows are bad, [R].

    Without `clocks`, every row is greedy.
    """
    if options is not None and clocks is not None:
        weights, bad = weigh(logits, options)
        return race(weights, clocks, options.greedy), bad
    return argmax(logits)


def argmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The first best token, [R], of each row of `logits` [R, V], and which rows are bad, [R]."""
    # `amax` is vectorised and `argmax` is not, so the latter sees only the best block.
    blocks = _in_blocks(logits.float(), -math.inf)
    best, block = blocks.amax(2).max(1)
    return _block_of(blocks, block).argmax(1).add_(block, alpha=BLOCK), _not_finite(best)


def _not_finite(values: Tensor) -> Tensor:
    return (values - values).isnan()


def _in_blocks(rows: Tensor, padding: float) -> Tensor:
    if rows.shape[1] <= BLOCK:
        return rows[:, None]
    if missing := -rows.shape[1] % BLOCK:
        rows = pad(rows, (0, missing), value=padding)
    return rows.unflatten(1, (-1, BLOCK))


def _block_of(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks.gather(1, block.view(-1, 1, 1).expand(-1, 1, blocks.shape[2]))[:, 0]
