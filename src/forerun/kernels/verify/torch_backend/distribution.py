"""From a row of logits to a token. The target and the drafter share all of it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.kernels.caching import cached_property
from forerun.kernels.verify.batch import Feature, FloatField, IntField, SamplingBatch
from forerun.kernels.verify.noise import BLOCK
from forerun.kernels.verify.torch_backend.truncation import best_logits, cut_by_mass
from forerun.kernels.verify.types import DraftVocab

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Options:
    """The sampling options of R rows. Each field reads as [R, 1]."""

    params: SamplingBatch
    floats: Tensor
    ints: Tensor

    @classmethod
    def of(cls, params: SamplingBatch, slots: Tensor | slice) -> Self:
        return cls(params, params.floats[:, slots, None], params.ints[:, slots, None])

    def repeated(self, times: int) -> "Options":
        """The options for `times` consecutive rows of each request. One request's broadcast."""
        if self.floats.shape[1] == 1:
            return self
        floats, ints = (table.expand(-1, -1, times) for table in (self.floats, self.ints))
        return Options(self.params, floats.flatten(1)[..., None], ints.flatten(1)[..., None])

    def __getitem__(self, field: FloatField | IntField) -> Tensor:
        return (self.floats if isinstance(field, FloatField) else self.ints)[field.value]

    @cached_property
    def key(self) -> Tensor:
        return self[IntField.KEY]

    @cached_property
    def greedy(self) -> Tensor:
        return self[FloatField.TEMPERATURE] == 0

    @cached_property
    def scale(self) -> Tensor:
        """log2(e) / temperature. A greedy row's is so large that only its best tokens weigh."""
        return (LOG2_E / self[FloatField.TEMPERATURE]).clamp_(max=torch.finfo(torch.float32).max)


def weigh_drafts(
    logits: Tensor, options: Options, vocab: DraftVocab | None
) -> tuple[Tensor, Tensor]:
    """`weigh` for draft logits [R, Vd], by target id, with 0 for tokens that the drafter lacks."""
    if vocab is None:
        return weigh(logits, options)
    ids = vocab.target_ids.expand(len(logits), -1)
    weights, bad = weigh(logits[:, : ids.shape[1]], options)
    return weights.new_zeros(len(logits), vocab.vocab_size).scatter_(1, ids, weights), bad


def weigh(logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Applies temperature, top-k, top-p and min-p to `logits`, [R, V].

    Returns:
        Weights, [R, V] float32, of which the best is 1; a greedy row's are 0 but for ties with
        its best. And which rows are bad, [R]; their weights mean nothing.
    """
    params = options.params
    if logits.dtype == torch.float64:
        logits = logits.float()
    values = logits.to(torch.float32, copy=True)
    best = values.amax(1, keepdim=True)
    has_top_k = params.max_top_k > 0
    weights = (values - best if has_top_k else values.sub_(best)).mul_(options.scale).exp2_()

    if has_top_k:
        _keep_top_k_then_top_p(weights, values, best, options)
    if params.has_top_p_alone:
        top_p = options[FloatField.TOP_P]
        alone = (top_p < 1) & (options[IntField.TOP_K] == 0)
        _keep_from(cut_by_mass(logits, weights, top_p).where(alone, -math.inf), logits, weights)
    if Feature.MIN_P in params.features:
        _keep_from(options[FloatField.MIN_P], weights, weights)
    return weights, _not_finite(best[:, 0])


def _keep_top_k_then_top_p(weights: Tensor, logits: Tensor, best: Tensor, options: Options) -> None:
    top_k, top_p = options[IntField.TOP_K], options[FloatField.TOP_P]
    leaders = best_logits(logits, options.params.max_top_k)
    last = (top_k.clamp(1, leaders.shape[1]) - 1).expand(len(logits), 1)
    _keep_from(leaders.gather(1, last).where(top_k > 0, -math.inf), logits, weights)
    if Feature.TOP_P in options.params.features:
        # Ties with the k-th logit count in the total, though they may not be among the leaders.
        goal = top_p * weights.sum(1, keepdim=True)
        running = (leaders - best).mul_(options.scale).exp2_().cumsum_(1)
        last = torch.minimum(last, (running < goal).sum(1, keepdim=True))
        applies = (top_k > 0) & (top_p < 1)
        _keep_from(leaders.gather(1, last).where(applies, -math.inf), logits, weights)


def _keep_from(cut: Tensor, values: Tensor, weights: Tensor) -> None:
    # Comparing in place gives floats, and is several times quicker than going through bools.
    weights.mul_(values.to(torch.float32, copy=True).ge_(cut))


def race(weights: Tensor, clocks: Tensor, greedy: Tensor) -> Tensor:
    """Draws [R] tokens in proportion to `weights` [R, V], or the first best where `greedy`."""
    blocks = _in_blocks(weights, 0)
    totals = blocks.sum(2)
    # A greedy row's weights are 0 or 1, so with equal clocks its first 1 wins.
    clocks = clocks.masked_fill(greedy, 1)
    totals = torch.where(greedy, totals.clamp(max=1), totals)
    block = totals.div_(clocks[:, BLOCK:]).argmax(1)
    winners = blocks.gather(1, block.view(-1, 1, 1).expand(-1, 1, blocks.shape[2]))[:, 0]
    lane = winners.div_(clocks[:, : blocks.shape[2]]).argmax(1)
    return lane.add_(block, alpha=BLOCK)


def draw(logits: Tensor, options: Options, clocks: Tensor) -> tuple[Tensor, Tensor]:
    """One token, [R], from each row of `logits` [R, V], and which rows are bad, [R]."""
    weights, bad = weigh(logits, options)
    return race(weights, clocks, options.greedy), bad


def argmax(
    logits: Tensor, shape: tuple[int, ...] = (-1,), widens: bool = True
) -> tuple[Tensor, Tensor]:
    """The first best token of each row of `logits` [R, V], and which rows are bad, in `shape`."""
    # `amax` is vectorised and `argmax` is not, so the latter sees only the best block.
    rows, size = logits.shape
    # Blocks of any width will do here, and one that divides the row saves a padded copy.
    if (width := math.gcd(size, BLOCK)) >= BLOCK // 4:
        blocks = logits.reshape(rows, -1, width)
    else:
        blocks, width = _in_blocks(logits, -math.inf), BLOCK
    if widens:
        blocks = blocks.float()
    best, block = blocks.amax(2, keepdim=True).max(1, keepdim=True)
    lane = blocks.gather(1, block.expand(-1, 1, blocks.shape[2])).argmax(2, keepdim=True)
    return lane.add_(block, alpha=width).view(shape), _not_finite(best).view(shape)


def _not_finite(values: Tensor) -> Tensor:
    return (values - values).isnan()


def _in_blocks(rows: Tensor, padding: float) -> Tensor:
    if rows.shape[1] <= BLOCK:
        return rows[:, None]
    if missing := -rows.shape[1] % BLOCK:
        rows = pad(rows, (0, missing), value=padding)
    return rows.view(rows.shape[0], -1, BLOCK)
