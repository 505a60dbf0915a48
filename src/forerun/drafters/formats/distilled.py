"""The format of the drafters that `forerun distill` writes. docs/distill.md describes it."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter
from torch import Tensor, nn

from forerun.drafters.dspark import BlockShape, ContextShortcut, DSparkDrafter
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.formats.mtp import default_options
from forerun.drafters.markov import MarkovHead
from forerun.drafters.mtp import MTPDrafter, MTPModule
from forerun.drafters.vocabulary import Vocabulary
from forerun.host import FeatureLayer

FORMAT_KEY = "forerun_format"
FORMATS = (1, 2)
DRAFT_VOCAB = "draft_vocab"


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


class _Record(_Strict):
    """A `config.json`. Format 1 lacks the keys that have defaults, and meant those values."""

    forerun_format: Literal[1, 2] = 2
    target: TargetRecord
    draft_vocab_size: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    logit_scale: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None


class MTPRecord(_Record):
    method: Literal["mtp"] = "mtp"
    num_nextn_predict_layers: PositiveInt

    def build(self, target: TargetParts) -> MTPDrafter:
        """With the target's whole vocabulary, and weights that are yet to be filled."""
        width, kinds = self.target.hidden_size, getattr(target.config, "layer_types", None) or []
        index = kinds.index("full_attention") if "full_attention" in kinds else 0
        spec = LayerSpec(None, {"attention_sinks": False}, index)
        modules = [
            MTPModule(target.make_layer(spec), width, lambda: nn.RMSNorm(width, self.rms_norm_eps))
            for _ in range(self.num_nextn_predict_layers)
        ]
        return target.place(MTPDrafter(modules, target.vocabulary(), target.max_positions))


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
    layer_model_type: Literal["qwen3"] = "qwen3"
    hidden_act: Literal["silu"] = "silu"
    rope_theta: PositiveFloat = 1e5
    markov_head_type: Literal["rnn"] = "rnn"
    embedding_norm_eps: PositiveFloat = torch.finfo(torch.float32).eps
    """Of the weightless RMS norm on the embeddings that the Markov head and the shortcut read."""

    def build(self, target: TargetParts) -> DSparkDrafter:
        """With the target's whole vocabulary, and weights that are yet to be filled."""
        width, rank, vocabulary = self.target.hidden_size, self.markov_rank, target.vocabulary()
        keys = {"num_hidden_layers", "intermediate_size", "head_dim", "hidden_act", "rms_norm_eps"}
        options = self.model_dump(include=keys | {"num_attention_heads", "num_key_value_heads"})
        options["hidden_size"] = width
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": self.rope_theta}
        layers = [
            target.make_layer(LayerSpec(self.layer_model_type, options, index, causal=False))
            for index in range(self.num_hidden_layers)
        ]
        # Tables over the vocabulary would be most of the file, and would learn nothing of rare
        # tokens, so both are projections of the target's own embedding and head.
        markov = MarkovHead(self.markov_head_type, rank, width, vocab_size=1, draft_vocab_size=None)
        markov.markov_w1 = _ProjectedEmbedding(vocabulary, width, rank, self.embedding_norm_eps)
        drafter = DSparkDrafter(
            layers,
            vocabulary,
            BlockShape(self.block_size, self.mask_token_id),
            hidden_size=width,
            feature_layers=self.feature_layers,
            max_positions=target.max_positions,
            markov_head=markov,
            confidence_inputs=width + rank,
            shortcut=ContextShortcut(self.block_size, width, self.embedding_norm_eps),
            eps=self.rms_norm_eps,
        )
        drafter.calibrate(self.confidence_temperatures, self.confidence_offsets)
        return target.place(drafter)


class _ProjectedEmbedding(nn.Linear):
    def __init__(self, vocabulary: Vocabulary, width: int, rank: int, eps: float) -> None:
        super().__init__(width, rank, bias=False)
        self._vocabulary, self._eps = vocabulary, eps

    def forward(self, input: Tensor) -> Tensor:
        embedded = self._vocabulary.embed(input)
        return super().forward(F.rms_norm(embedded, embedded.shape[-1:], eps=self._eps))


Record = MTPRecord | DSparkRecord
_RECORDS: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="method")])


class StoredDistilled(StoredDrafter):
    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        if config[FORMAT_KEY] not in FORMATS:
            raise ValueError(
                f"{source} has format {config[FORMAT_KEY]!r}, and this release of Forerun reads "
                f"formats up to {FORMATS[-1]}"
            )
        self.record = record = _RECORDS.validate_python(config)
        self.decoding_type = "MTP" if record.method == "mtp" else "DSpark"
        if record.method == "mtp":
            self.options = default_options(record.num_nextn_predict_layers)
        keys = "model_type", "hidden_size", "num_hidden_layers"
        actual = {key: getattr(target.config, key) for key in keys}
        faults = [
            f"{key} is {value}, not {getattr(record.target, key)}"
            for key, value in (actual | {"vocab_size": target.vocab_size}).items()
            if value != getattr(record.target, key)
        ]
        if faults:
            raise ValueError(
                f"{source} was made for {record.target.name or 'another target'}, and doesn't fit "
                f"this one, whose {', '.join(faults)}"
            )

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return FORMAT_KEY in config

    def build(self, tensors: Mapping[str, Tensor]) -> MTPDrafter | DSparkDrafter:
        drafter = self.record.build(self.target)
        layers = [getattr(layer, "block", layer) for layer in drafter.layers]
        token_ids = torch.empty(self.record.draft_vocab_size, dtype=torch.long)
        self.load_as_named(drafter, layers, {DRAFT_VOCAB: token_ids}, tensors)
        vocabulary = self.target.vocabulary(token_ids).scaled(self.record.logit_scale)
        drafter.vocabulary = vocabulary.capped(self.record.final_logit_softcapping)
        return drafter
