"""Writing a distilled drafter, and telling the target that it was made for."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from forerun.checkpoints.parallel import whole
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import WEIGHTS
from forerun.drafters.formats.distilled import DRAFT_VOCAB, Record, TargetRecord
from forerun.models.quantised import is_quantised

_SAMPLES_PER_TENSOR = 16


def describe_target(target: Target) -> TargetRecord:
    largest = max(target.decoder.layers[-1].parameters(), key=torch.numel)
    samples: list[float] = []
    # Quantising changes the values, but it is the same model to a drafter.
    for weight in () if is_quantised(target.model) else (target.embedding.weight, largest):
        if weight.is_meta:  # another engine holds it
            break
        stride = (weight.numel() - 1) // (_SAMPLES_PER_TENSOR - 1)
        samples += whole(weight).flatten()[::stride][:_SAMPLES_PER_TENSOR].tolist()
    # A folder's path says something about its owner, and nothing about the model.
    is_folder = target.source.is_local
    return TargetRecord(
        name=Path(target.source).name if is_folder else target.source,
        model_type=target.config.model_type,
        hidden_size=target.config.hidden_size,
        num_hidden_layers=target.config.num_hidden_layers,
        vocab_size=target.vocab_size,
        weight_samples=tuple(samples),
    )


def warn_if_retrained(record: TargetRecord, target: Target, source: str) -> None:
    pairs = zip(record.weight_samples, describe_target(target).weight_samples, strict=False)
    # The tolerance is that of rounding to bfloat16.
    if any(abs(ours - theirs) > abs(ours) / 128 + 1e-6 for ours, theirs in pairs):
        warnings.warn(
            f"{source} was distilled for other weights ({record.name or 'unnamed'}) than this "
            "target's. The output is unaffected, but fewer drafts may be accepted.",
            stacklevel=2,
        )


def save_distilled(folder: Path, record: Record, tensors: dict[str, Tensor]) -> None:
    """Writes a drafter's `tensors`, `DRAFT_VOCAB` among them, with its weights in bfloat16."""
    folder.mkdir(parents=True, exist_ok=True)
    small = {
        name: tensor.to("cpu", torch.int32 if name == DRAFT_VOCAB else torch.bfloat16)
        for name, tensor in tensors.items()
    }
    # `save_file` would make a file that only its owner can read.
    (folder / WEIGHTS).write_bytes(save(small))
    (folder / "config.json").write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
