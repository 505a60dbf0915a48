"""Published DSpark and DFlash checkpoints: DeepSpec's, speculators' and z-lab's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from forerun.drafters.dspark import BlockShape, DSparkDrafter
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.markov import MarkovHead
from forerun.drafters.vocabulary import Vocabulary

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
# What transformers takes for a key that a Qwen3 config lacks.
_QWEN3_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


@dataclass(frozen=True)
class _Layout:
    """What the layouts disagree about.

    Attributes:
        feature_layers: Zero-based, each meaning that layer's output.
        heads: The config keys of the Markov and confidence heads.
        own_tensors: Which of the embedding and the head must be in the file. Others may be.
    """

    geometry: Mapping[str, Any]
    block: BlockShape
    feature_layers: list[int]
    heads: Mapping[str, Any]
    own_tensors: tuple[str, ...] = ()
    draft_vocab_size: int | None = None
    causal_when_sliding: bool = False


class StoredDSpark(StoredDrafter):
    decoding_type = "DSpark"

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        try:
            self._layout = _read_layout(source, dict(config))
            self._geometry = _QWEN3_DEFAULTS | dict(self._layout.geometry)
            self._check_fit()
        except KeyError as error:
            raise ValueError(f"the config of {source} has no {error}") from None

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return (
            any("DSpark" in name or "DFlash" in name for name in config.get("architectures") or [])
            or str(config.get("speculators_model_type")).startswith(("dspark", "dflash"))
            or any(key.startswith(("dspark_", "dflash_")) for key in config)
        )

    def build(self, tensors: Mapping[str, Tensor]) -> DSparkDrafter:
        layout, geometry, target = self._layout, self._geometry, self.target
        width, vocab_size, heads = geometry["hidden_size"], geometry["vocab_size"], layout.heads
        draft_vocab_size = layout.draft_vocab_size or vocab_size
        rank = heads.get("markov_rank", 0)
        markov, confidence_inputs = None, 0
        if rank:
            kind = heads.get("markov_head_type", "vanilla")
            if kind not in ("vanilla", "gated", "rnn"):
                raise ValueError(
                    f"{self.source} has markov_head_type {kind!r}, which isn't supported"
                )
            markov = MarkovHead(kind, rank, width, vocab_size, draft_vocab_size)
        if heads.get("enable_confidence_head"):
            confidence_inputs = width + rank * heads.get("confidence_head_with_markov", True)
        layers = [target.make_layer(self._spec(i)) for i in range(geometry["num_hidden_layers"])]
        drafter = DSparkDrafter(
            layers,
            target.vocabulary(),
            layout.block,
            hidden_size=width,
            feature_layers=layout.feature_layers,
            max_positions=geometry["max_position_embeddings"],
            markov_head=markov,
            confidence_inputs=confidence_inputs,
            eps=geometry["rms_norm_eps"],
        )

        others = {
            name: torch.empty(rows, width, dtype=target.dtype, device=target.device)
            for name, rows in [(_EMBEDDING, vocab_size), (_HEAD, draft_vocab_size)]
            if name in self.names or name in layout.own_tensors
        }
        for name, size in [("d2t", draft_vocab_size), ("t2d", vocab_size)]:
            if name in self.names or draft_vocab_size < vocab_size:
                others[name] = torch.empty(size, dtype=torch.long, device=target.device)
        self.load_as_named(target.place(drafter), layers, others, tensors)
        drafter.vocabulary = _vocabulary(others, target)
        return drafter

    def _spec(self, index: int) -> LayerSpec:
        geometry = self._geometry
        kinds = geometry.get("layer_types")
        slides = (
            kinds[index] == "sliding_attention" if kinds else index >= geometry["max_window_layers"]
        )
        window = geometry["sliding_window"] if slides and geometry["use_sliding_window"] else None
        causal = self._layout.causal_when_sliding and window is not None
        return LayerSpec("qwen3", geometry, index, causal, window)

    def _check_fit(self) -> None:
        source, layout, geometry, target = self.source, self._layout, self._geometry, self.target
        depth = target.config.num_hidden_layers
        for name, theirs, ours in [
            ("hidden size", geometry["hidden_size"], target.config.hidden_size),
            ("vocabulary", geometry["vocab_size"], target.vocab_size),
            ("layer count", self.config.get("num_target_layers", depth), depth),
        ]:
            if theirs != ours:
                raise ValueError(f"{source} is for a target whose {name} is {theirs}, not {ours}")
        if not all(-1 <= layer < depth for layer in layout.feature_layers):
            raise ValueError(
                f"{source} reads layers {layout.feature_layers} of a target with {depth}"
            )
        if not 0 <= layout.block.mask_token_id < geometry["vocab_size"]:
            raise ValueError(
                f"{source} has mask_token_id {layout.block.mask_token_id}, out of range"
            )


def _read_layout(source: str, config: dict[str, Any]) -> _Layout:
    architectures = config.get("architectures") or []
    if "dspark_block_size" in config:
        raise ValueError(f"{source} has DeepSeek-V4's embedded DSpark, which isn't supported yet")
    if "Gemma4DSparkModel" in architectures:
        raise ValueError(f"{source} is a Gemma4DSparkModel (Gemma 4), which isn't supported yet")
    if "Qwen3DSparkModel" in architectures:
        # DeepSpec's DFlash checkpoints are these too, at rank 0, and keep this alignment.
        block = BlockShape(config["block_size"], config["mask_token_id"])
        return _Layout(config, block, config["target_layer_ids"], config, (_EMBEDDING, _HEAD))
    if (kind := config.get("speculators_model_type")) in ("dspark", "dflash"):
        # Absent keys take the defaults of speculators, which wrote the file.
        heads = {"markov_rank": 256, "enable_confidence_head": True} | config
        anchor_predicts = config.get("sample_from_anchor", kind == "dspark")
        return _Layout(
            config["transformer_layer_config"],
            BlockShape(config["block_size"], config["mask_token_id"], anchor_predicts),
            [layer - 1 for layer in config["aux_hidden_state_layer_ids"]],
            heads if kind == "dspark" else {},
            draft_vocab_size=config["draft_vocab_size"],
            causal_when_sliding=not config.get("sliding_window_non_causal", False),
        )
    if "dflash_config" in config:
        options = config | config["dflash_config"]
        block = BlockShape(options["block_size"], options["mask_token_id"], anchor_predicts=False)
        return _Layout(config, block, options["target_layer_ids"], {}, causal_when_sliding=True)
    raise ValueError(f"{source} is a {kind or architectures} drafter, which isn't supported")


def _vocabulary(tensors: dict[str, Tensor], target: TargetParts) -> Vocabulary:
    """The checkpoint's embedding and head, or the target's where it has none or only a copy."""
    token_ids, head = None, target.head.weight
    if "d2t" in tensors:
        token_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]), device=target.device)
    vocabulary = target.vocabulary(token_ids)
    if _EMBEDDING in tensors and not torch.equal(tensors[_EMBEDDING], target.embedding.weight):
        vocabulary = replace(vocabulary, embed=nn.Embedding.from_pretrained(tensors[_EMBEDDING]))
    if _HEAD in tensors and not torch.equal(
        tensors[_HEAD], head if token_ids is None else head[token_ids]
    ):
        vocabulary = replace(vocabulary, head=target.linear(tensors[_HEAD]))
    return vocabulary
