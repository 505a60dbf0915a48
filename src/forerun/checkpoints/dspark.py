"""Published DSpark and DFlash checkpoints: DeepSpec's, speculators' and z-lab's."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config

from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import load_strictly, read_tensors, stored_tensors
from forerun.drafters import BlockShape, DSparkDrafter, MarkovHead, Vocabulary
from forerun.models.layers import new_block_layers
from forerun.models.packing import linear_of
from forerun.models.vocabulary import target_vocabulary

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class _Layout:
    """What the layouts disagree about.

    Attributes:
        feature_layers: Zero-based, each meaning that layer's output.
        heads: The config keys of the Markov and confidence heads.
        own_tensors: Which of the embedding and the head must be in the file. Others may be.
    """

    geometry: dict[str, Any]
    block: BlockShape
    feature_layers: list[int]
    heads: dict[str, Any]
    own_tensors: tuple[str, ...] = ()
    draft_vocab_size: int | None = None
    causal_when_sliding: bool = False


def is_dspark(config: dict[str, Any]) -> bool:
    """Whether a checkpoint's config is of any DSpark or DFlash layout, supported or not."""
    return (
        any("DSpark" in name or "DFlash" in name for name in config.get("architectures") or [])
        or str(config.get("speculators_model_type")).startswith(("dspark", "dflash"))
        or any(key.startswith(("dspark_", "dflash_")) for key in config)
    )


def load_dspark(source: str, config: dict[str, Any], target: Target) -> DSparkDrafter:
    try:
        layout = _read_layout(source, config)
    except KeyError as error:
        raise ValueError(f"the config of {source} has no {error}") from None
    geometry = Qwen3Config(**layout.geometry)
    _check_fit(source, config, layout, geometry, target)

    found = read_tensors(source)
    width, heads = geometry.hidden_size, layout.heads
    draft_vocab_size = layout.draft_vocab_size or geometry.vocab_size
    rank = heads.get("markov_rank", 0)
    markov, confidence_inputs = None, 0
    if rank:
        kind = heads.get("markov_head_type", "vanilla")
        if kind not in ("vanilla", "gated", "rnn"):
            raise ValueError(f"{source} has markov_head_type {kind!r}, which isn't supported")
        markov = MarkovHead(kind, rank, width, geometry.vocab_size, draft_vocab_size)
    if heads.get("enable_confidence_head"):
        confidence_inputs = width + rank * heads.get("confidence_head_with_markov", True)
    drafter = DSparkDrafter(
        new_block_layers(geometry, target, layout.causal_when_sliding),
        target_vocabulary(target),
        layout.block,
        hidden_size=width,
        feature_layers=layout.feature_layers,
        max_positions=geometry.max_position_embeddings,
        markov_head=markov,
        confidence_inputs=confidence_inputs,
        eps=geometry.rms_norm_eps,
    ).to(target.device, target.dtype)

    others = {
        name: torch.empty(rows, width, dtype=target.dtype, device=target.device)
        for name, rows in [(_EMBEDDING, geometry.vocab_size), (_HEAD, draft_vocab_size)]
        if name in found or name in layout.own_tensors
    }
    for name, size in [("d2t", draft_vocab_size), ("t2d", geometry.vocab_size)]:
        if name in found or draft_vocab_size < geometry.vocab_size:
            others[name] = torch.empty(size, dtype=torch.long, device=target.device)
    load_strictly(stored_tensors(drafter) | others, found, source)
    drafter.vocabulary = _vocabulary(others, target)
    return drafter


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


def _check_fit(
    source: str, config: dict[str, Any], layout: _Layout, geometry: Qwen3Config, target: Target
) -> None:
    depth = target.config.num_hidden_layers
    for name, theirs, ours in [
        ("hidden size", geometry.hidden_size, target.config.hidden_size),
        ("vocabulary", geometry.vocab_size, target.vocab_size),
        ("layer count", config.get("num_target_layers", depth), depth),
    ]:
        if theirs != ours:
            raise ValueError(f"{source} is for a target whose {name} is {theirs}, not {ours}")
    if not all(-1 <= layer < depth for layer in layout.feature_layers):
        raise ValueError(f"{source} reads layers {layout.feature_layers} of a target with {depth}")
    if not 0 <= layout.block.mask_token_id < geometry.vocab_size:
        raise ValueError(f"{source} has mask_token_id {layout.block.mask_token_id}, out of range")


def _vocabulary(tensors: dict[str, Tensor], target: Target) -> Vocabulary:
    """The checkpoint's embedding and head, or the target's where it has none or only a copy."""
    token_ids = None
    if "d2t" in tensors:
        offsets = tensors["d2t"]
        token_ids = offsets + torch.arange(len(offsets), device=offsets.device)
    vocabulary: Any = target_vocabulary(target, token_ids)
    if _EMBEDDING in tensors and not torch.equal(tensors[_EMBEDDING], vocabulary.embed.weight):
        vocabulary = replace(vocabulary, embed=nn.Embedding.from_pretrained(tensors[_EMBEDDING]))
    if _HEAD in tensors and not torch.equal(tensors[_HEAD], vocabulary.head.weight):
        vocabulary = replace(vocabulary, head=linear_of(tensors[_HEAD]))
    return vocabulary
