"""Measuring and calibrating DSpark's confidence on real decoding steps."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.config import DSparkDecodingConfig, SamplingParams
from forerun.drafters import DSparkDrafter
from forerun.engine import LLM
from forerun.host import RequestUpdate

BINS = 10


def observe(
    target: Target, drafter: DSparkDrafter, prompts: Sequence[Sequence[int]], max_tokens: int
) -> tuple[Tensor, Tensor]:
    """Decodes greedily, verifying whole blocks.

    Returns:
        For each step, the predicted survival of its drafts and whether they survived: [steps, N].
    """
    longest = min(max(map(len, prompts)) + max_tokens, target.max_positions)
    config = DSparkDecodingConfig(adaptive_draft_len=False)
    llm = LLM(target, config, draft_model=drafter, max_seq_len=longest)
    updates: list[RequestUpdate] = []
    with llm.watch(updates.append):
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens))
    size = drafter.block.num_drafts
    whole = [update for update in updates if len(update.drafts) == size]
    predicted = torch.tensor([update.survival for update in whole]).view(-1, size)
    accepted = torch.tensor([len(update.new_tokens) - 1 for update in whole])
    return predicted, accepted[:, None] > torch.arange(size)


def calibration_error(predicted: Tensor, happened: Tensor) -> float:
    """The expected calibration error of the probabilities `predicted` [steps]."""
    bins = (predicted * BINS).long().clamp(max=BINS - 1)
    gaps = torch.zeros(BINS).index_add(0, bins, predicted - happened.float())
    return float(gaps.abs().sum() / max(len(predicted), 1))


def fit_calibration(survival: Tensor, survived: Tensor) -> tuple[list[float], list[float]]:
    """Each position's likeliest temperature and offset, on the steps that reached it.

    A temperature alone can't correct a head that is more often right in training than after.
    Both arguments are [steps, N].
    """
    confidence = survival / F.pad(survival[:, :-1], (1, 0), value=1).clamp(min=1e-30)
    reached = F.pad(survived[:, :-1], (1, 0), value=True)
    grid = torch.cartesian_prod(2 ** (torch.arange(-12, 13) / 8), torch.arange(-20, 21) / 10)
    temperatures, offsets = grid.T[..., None]
    # A weak prior settles a position that few steps reached.
    prior = (temperatures.log() ** 2 + offsets**2)[:, 0]
    best = []
    for logits, happened, rows in zip(confidence.logit(1e-6).T, survived.T, reached.T, strict=True):
        signs = 2 * happened[rows].float() - 1
        likelihood = F.logsigmoid(signs * (logits[rows] / temperatures + offsets)).sum(1)
        best.append([round(value, 3) for value in grid[(likelihood - prior).argmax()].tolist()])
    return [temperature for temperature, _ in best], [offset for _, offset in best]
