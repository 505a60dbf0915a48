"""The format of the drafters that `forerun distill` writes. docs/distill.md describes it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter
from safetensors.torch import save
from torch import Tensor, nn
from transformers import Qwen3Config

from forerun.checkpoints.parallel import whole
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import WEIGHTS, load_strictly, read_tensors, stored_tensors
from forerun.drafters import (
    BlockShape,
    DSparkDrafter,
    MarkovHead,
    MTPDrafter,
    MTPModule,
    Vocabulary,
)
from forerun.drafters.dspark import ContextShortcut
from forerun.host import FeatureLayer
from forerun.models.layers import new_block_layers, new_target_layer
from forerun.models.vocabulary import target_vocabulary

FORMAT_KEY = "forerun_format"
FORMAT_VERSION = 1
DRAFT_VOCAB = "draft_vocab"
_SAMPLES_PER_TENSOR = 16


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TargetRecord(_Strict):
    """Identifies a target wherever it is stored, and in whichever dtype it is loaded."""

    name: str
    model_type: str
    hidden_size: int
    num_hidden_layers: int
    vocab_size: int
    weight_samples: tuple[float, ...]
    """Evenly spaced values of the embedding, and then of the last layer's largest tensor."""

    @classmethod
    def of(cls, target: Target) -> "TargetRecord":
        largest = max(target.decoder.layers[-1].parameters(), key=torch.numel)
        samples: list[float] = []
        for weight in (target.model.get_input_embeddings().weight, largest):
            stride = (weight.numel() - 1) // (_SAMPLES_PER_TENSOR - 1)
            samples += whole(weight).flatten()[::stride][:_SAMPLES_PER_TENSOR].tolist()
        # A folder's path says something about its owner, and nothing about the model.
        is_folder = Path(target.source).exists()
        return cls(
            name=Path(target.source).name if is_folder else target.source,
            model_type=target.config.model_type,
            hidden_size=target.config.hidden_size,
            num_hidden_layers=target.config.num_hidden_layers,
            vocab_size=target.vocab_size,
            weight_samples=tuple(samples),
        )

    def check(self, target: Target, source: str) -> None:
        actual = self.of(target)
        faults = [
            f"{field} is {getattr(actual, field)}, not {getattr(self, field)}"
            for field in ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
            if getattr(actual, field) != getattr(self, field)
        ]
        # The tolerance is that of rounding to bfloat16.
        pairs = zip(self.weight_samples, actual.weight_samples, strict=True)
        if not faults and any(
            abs(ours - theirs) > abs(ours) / 128 + 1e-6 for ours, theirs in pairs
        ):
            faults.append("weights differ")
        if faults:
            raise ValueError(
                f"{source} was made for {self.name or 'another target'}, and doesn't fit "
                f"{actual.name or 'this one'}, whose {', '.join(faults)}"
            )


class _Record(_Strict):
    forerun_format: Literal[1] = 1
    target: TargetRecord
    draft_vocab_size: PositiveInt


class MTPRecord(_Record):
    method: Literal["mtp"] = "mtp"
    num_nextn_predict_layers: PositiveInt

    def build(self, target: Target, vocabulary: Vocabulary) -> MTPDrafter:
        layers = [
            MTPModule(new_target_layer(target), self.target.hidden_size)
            for _ in range(self.num_nextn_predict_layers)
        ]
        return MTPDrafter(layers, vocabulary, target.max_positions)


class DSparkRecord(_Record):
    method: Literal["dspark"] = "dspark"
    feature_layers: tuple[FeatureLayer, ...]
    block_size: PositiveInt
    mask_token_id: int
    num_hidden_layers: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    markov_rank: PositiveInt
    confidence_temperatures: tuple[PositiveFloat, ...]
    confidence_offsets: tuple[float, ...]

    def build(self, target: Target, vocabulary: Vocabulary) -> DSparkDrafter:
        width, rank = self.target.hidden_size, self.markov_rank
        geometry = {"num_hidden_layers", "intermediate_size", "head_dim"}
        geometry |= {"num_attention_heads", "num_key_value_heads"}
        config = Qwen3Config(
            hidden_size=width,
            rms_norm_eps=1e-6,
            rope_parameters={"rope_type": "default", "rope_theta": 1e5},
            **self.model_dump(include=geometry),
        )
        # Tables over the vocabulary would be most of the file, and would learn nothing of rare
        # tokens, so both are projections of the target's own embedding and head.
        markov = MarkovHead("rnn", rank, width, vocab_size=1, draft_vocab_size=None)
        markov.markov_w1 = _ProjectedEmbedding(vocabulary, width, rank)
        drafter = DSparkDrafter(
            new_block_layers(config, target),
            vocabulary,
            BlockShape(self.block_size, self.mask_token_id),
            hidden_size=width,
            feature_layers=self.feature_layers,
            max_positions=target.max_positions,
            markov_head=markov,
            confidence_inputs=width + rank,
            shortcut=ContextShortcut(self.block_size, width),
        )
        drafter.calibrate(self.confidence_temperatures, self.confidence_offsets)
        return drafter


class _ProjectedEmbedding(nn.Linear):
    def __init__(self, vocabulary: Vocabulary, width: int, rank: int) -> None:
        super().__init__(width, rank, bias=False)
        self._vocabulary = vocabulary

    def forward(self, input: Tensor) -> Tensor:
        embedded = self._vocabulary.embed(input)
        return super().forward(F.rms_norm(embedded, embedded.shape[-1:]))


Record = MTPRecord | DSparkRecord
_RECORDS: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="method")])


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


def load_distilled(
    source: str, config: dict[str, Any], target: Target
) -> MTPDrafter | DSparkDrafter:
    if config[FORMAT_KEY] != FORMAT_VERSION:
        raise ValueError(
            f"{source} has format {config[FORMAT_KEY]!r}, and this release of Forerun reads "
            f"format {FORMAT_VERSION}"
        )
    record = _RECORDS.validate_python(config)
    record.target.check(target, source)
    found = read_tensors(source)
    drafter = record.build(target, target_vocabulary(target)).to(target.device, target.dtype)
    token_ids = torch.empty(record.draft_vocab_size, dtype=torch.long)
    load_strictly(stored_tensors(drafter) | {DRAFT_VOCAB: token_ids}, found, source)
    drafter.vocabulary = target_vocabulary(target, token_ids)
    return drafter
