"""The training loop: Muon on the matrices, AdamW on the rest, and checkpoints to resume from."""

import io
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forerun.distill.batch import Batch
from forerun.distill.data import Example
from forerun.distill.storage import staged

BATCH_ROWS = 2304
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
WARM_UP_STEPS = 30
CHECKPOINT_STEPS = 100

Loss = Callable[[Batch], tuple[Tensor, Tensor]]


def batches_of(examples: Sequence[Example], seed: int) -> list[list[Example]]:
    """One epoch, in batches of about `BATCH_ROWS` rows whose examples are of similar length."""
    shuffler = random.Random(seed)
    batches: list[list[Example]] = [[]]
    # Lengths are blurred, or every batch would have the same members in every epoch.
    for example in sorted(examples, key=lambda one: len(one.tokens) + 24 * shuffler.random()):
        if batches[-1] and (len(batches[-1]) + 1) * len(example.tokens) > BATCH_ROWS:
            batches.append([])
        batches[-1].append(example)
    shuffler.shuffle(batches)
    return batches


def train(
    drafter: nn.Module,
    loss_of: Loss,
    examples: Sequence[Example],
    *,
    epochs: int,
    seed: int,
    checkpoint: Path,
    report: Callable[[int, int, float], None],
) -> None:
    """Trains `drafter` in place, going on from `checkpoint` if that exists.

    Args:
        report: Called with the steps that are done, all steps, and the recent agreement.
    """
    weights = list(drafter.parameters())
    device = weights[0].device
    matrices = [weight for weight in weights if weight.ndim == 2 and min(weight.shape) > 16]
    others = [weight for weight in weights if all(weight is not m for m in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0),
    ]
    schedule = [batch for epoch in range(epochs) for batch in batches_of(examples, seed + epoch)]
    parts = [drafter, *optimizers]
    first_step = _resume(checkpoint, parts) if checkpoint.exists() else 0

    tally = torch.zeros(2)
    for step in range(first_step, len(schedule)):
        rate = min((step + 1) / WARM_UP_STEPS, 1, 1.25 * (1 - step / len(schedule)))
        loss, agreement = _run(loss_of, schedule[step], device, seed + step)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * rate
            optimizer.step()
            optimizer.zero_grad()
        if (step + 1) % CHECKPOINT_STEPS == 0 or step + 1 == len(schedule):
            _save(checkpoint, step + 1, parts)
        tally = 0.98 * tally + agreement.cpu()
        report(step + 1, len(schedule), float(tally[0] / tally[1].clamp(min=1)))


@torch.no_grad()
def agreement_on(loss_of: Loss, examples: Sequence[Example], device: torch.device) -> float:
    """The share of first drafts that are the target's best token."""
    tallies = [_run(loss_of, batch, device, 0)[1] for batch in batches_of(examples, 0)]
    agreed, total = torch.stack(tallies).sum(0).tolist()
    return agreed / max(total, 1)


def _run(
    loss_of: Loss, examples: Sequence[Example], device: torch.device, seed: int
) -> tuple[Tensor, Tensor]:
    # A seed per step makes a resumed run the same as an unbroken one.
    with torch.random.fork_rng(), torch.autocast(device.type, torch.bfloat16):
        torch.manual_seed(seed)
        return loss_of(Batch(examples, device))


def _save(path: Path, step: int, parts: list[Any]) -> None:
    # Straight to a file, `torch.save` would hide that the disk is full.
    content = io.BytesIO()
    torch.save((step, [part.state_dict() for part in parts]), content)
    with staged(path.parent) as folder:
        (folder / path.name).write_bytes(content.getbuffer())


def _resume(path: Path, parts: list[Any]) -> int:
    step, states = torch.load(path, "cpu", weights_only=True)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    return step
