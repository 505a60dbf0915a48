"""Measuring and calibrating DSpark's confidence on real decoding steps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.checkpoints.target import Target
from forerun.config import DSparkDecodingConfig, SamplingParams
from forerun.drafters import DSparkDrafter
from forerun.engine import LLM
from forerun.host import WorkerOutput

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
    size = drafter.block.num_drafts
    predicted, accepted = [torch.empty(0, size)], [torch.empty(0, dtype=torch.long)]

    def record(worker: Any, inputs: tuple[Any, ...], output: WorkerOutput) -> None:
        drafts = inputs[5].drafts
        if drafts.tokens.shape[1] == size:
            whole = drafts.counts == size
            predicted.append(drafts.survival[whole].cpu())
            accepted.append(output.new_tokens_lens[whole].cpu() - 1)

    llm.worker.register_forward_hook(record)
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens))
    return torch.cat(predicted), torch.cat(accepted)[:, None] > torch.arange(size)


def calibration_error(predicted: Tensor, happened: Tensor) -> float:
    """The expected calibration error of the probabilities `predicted` [steps]."""
    bins = (predicted * BINS).long().clamp(max=BINS - 1)
    gaps = torch.zeros(BINS).index_add(0, bins, predicted - happened.float())
    return float(gaps.abs().sum() / max(len(predicted), 1))


def fit_temperatures(survival: Tensor, survived: Tensor) -> list[float]:
    """Fits each position in turn, for the least error in its survival. Both are [steps, N]."""
    confidence = survival / F.pad(survival[:, :-1], (1, 0), value=1).clamp(min=1e-30)
    # The nearest to 1 come first, and so win a tie.
    grid = [round(2 ** (step / 16), 3) for step in sorted(range(-24, 25), key=abs)]
    temperatures, so_far = [], torch.ones(len(survival))
    for logits, happened in zip(confidence.logit(1e-6).T, survived.T, strict=True):
        errors = [calibration_error(so_far * (logits / t).sigmoid(), happened) for t in grid]
        temperatures.append(grid[errors.index(min(errors))])
        so_far = so_far * (logits / temperatures[-1]).sigmoid()
    return temperatures
