"""The EAGLE-3 drafter that `forerun distill` fits: its shape, its first weights and its files."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from safetensors.torch import save
from torch import Tensor, nn

from forerun.checkpoints.distilled import describe_target
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import WEIGHTS
from forerun.distill.data import Example
from forerun.distill.storage import MAKER_KEY
from forerun.drafters import Eagle3Drafter, TargetParts
from forerun.drafters.formats.eagle3 import (
    GEOMETRY,
    LAYER_IDS,
    STORED_NAMES,
    StoredEagle3,
    default_feature_layers,
)
from forerun.drafters.formats.vocabulary import EMBEDDING, HEAD

MIN_TARGET_LAYERS = 3
MAX_HEAD_SIZE = 128
ROPE_THETA = 1e5
SAMPLE_ROWS = 20_000
RIDGE = 0.01
WHITENING_FLOOR = 0.05


class Eagle3Record(BaseModel):
    """The `config.json` of an EAGLE-3.1 drafter of one layer."""

    method: Literal["eagle3"] = "eagle3"
    config: dict[str, Any]

    @classmethod
    def describe(cls, target: Target, draft_vocab_size: int) -> "Eagle3Record":
        if target.head.bias is not None:
            raise ValueError("its output head has a bias, which EAGLE-3's layouts can't store")
        width = target.config.hidden_size
        head_size = math.gcd(width, MAX_HEAD_SIZE)
        geometry = {
            "model_type": "llama",
            "vocab_size": target.vocab_size,
            "hidden_size": width,
            "intermediate_size": -(-width * 8 // 3 // 128) * 128,
            "num_hidden_layers": 1,
            # A token reaches the layer only as an attention value, so those have the full width.
            "num_attention_heads": width // head_size,
            "num_key_value_heads": width // head_size,
            "head_dim": head_size,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "max_position_embeddings": target.max_positions,
            "tie_word_embeddings": False,
        }
        layers = feature_layers(target)
        verifier = {
            "name_or_path": describe_target(target).name,
            "architectures": [type(target.model).__name__],
        }
        config = {
            MAKER_KEY: "forerun",
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": verifier,
            },
            GEOMETRY: geometry,
            LAYER_IDS: [layer + 1 for layer in layers],
            "draft_vocab_size": draft_vocab_size,
            "fc_norm": True,
            "norm_output": True,
            "norm_before_residual": False,
            # SGLang reads none of the nested keys, so they stand again as SpecForge has them.
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {LAYER_IDS: list(layers), "use_aux_hidden_state": True},
            "dtype": "bfloat16",
            **geometry,
        }
        return cls(config=config)

    def build(self, target: TargetParts) -> Eagle3Drafter:
        return StoredEagle3(self.config, (), target, "the new drafter").untrained()


def feature_layers(target: Target) -> tuple[int, ...]:
    """EAGLE-3's usual three. Engines capture layers in the order that they run, each once."""
    depth = target.config.num_hidden_layers
    if depth < MIN_TARGET_LAYERS:
        raise ValueError(f"EAGLE-3 reads three of its layers, and it has only {depth}")
    layers = default_feature_layers(depth)
    return layers if list(layers) == sorted(set(layers)) else (depth - 4, depth - 3, depth - 2)


@torch.no_grad()
def fit_first_weights(drafter: Eagle3Drafter, examples: Sequence[Example]) -> None:
    """Starts the drafter as what an MTP head is from its first step, which saves most of a run.

    `fc` estimates the target's final state, and so the first draft step's input is like the later
    steps'. Each head attends to its own row, and so passes that row's token on to the MLP.
    """
    features, final, next_tokens = _sample(drafter, examples)
    scales = drafter.normalise(features).square().mean(0).add(1e-6).rsqrt()
    for norm, scale in zip(drafter.fc_norm, scales.chunk(len(drafter.fc_norm)), strict=True):
        norm.get_parameter("weight").copy_(scale)
    inputs = drafter.normalise(features)
    fitted = torch.linalg.solve(_moments(inputs, RIDGE), inputs.T @ final / len(inputs))
    drafter.get_parameter("fc.weight").copy_(fitted.T)

    embedded = drafter.embedding_norm(drafter.vocabulary.embed(next_tokens).float())
    hidden = drafter.hidden_norm(drafter.project(features))
    weights, width = drafter.layers[0].state_dict(), final.shape[1]
    queries, keys, values = (weights[f"self_attn.{name}_proj.weight"] for name in "qkv")
    # Equal queries and keys match best on their own row.
    keys.copy_(queries.copy_(_spread(embedded, hidden)))
    values[:, :width] = _spread(embedded)
    values[:, width:] /= 2


def save_eagle3(
    folder: Path, record: Eagle3Record, drafter: Eagle3Drafter, target: Target, token_ids: Tensor
) -> None:
    """Writes the speculators layout, with its weights in bfloat16."""
    weights = {STORED_NAMES.get(name, name): each for name, each in drafter.state_dict().items()}
    weights[EMBEDDING] = target.model.get_input_embeddings().weight
    weights[HEAD] = target.head.weight[token_ids]
    tensors = {name: each.to("cpu", torch.bfloat16) for name, each in weights.items()}
    if len(token_ids) < target.vocab_size:
        tensors["d2t"] = token_ids.cpu() - torch.arange(len(token_ids))
        tensors["t2d"] = torch.isin(torch.arange(target.vocab_size), token_ids.cpu())
    # `save_file` would make a file that only its owner can read.
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))
    text = json.dumps(record.config, indent=2) + "\n"
    (folder / "config.json").write_text(text, encoding="utf-8")


def _sample(drafter: Eagle3Drafter, examples: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """The features, final states and next tokens of some rows from which drafting starts."""
    layers, rows = drafter.wiring.feature_layers, []
    # The fit needs several rows for each of its inputs.
    wanted = max(SAMPLE_ROWS, 8 * len(layers) * examples[0].states["final"].shape[1])
    for example in examples:
        anchors = slice(example.prompt_len - 1, -1)
        features = torch.cat([example.states[layer][anchors] for layer in layers], dim=1)
        next_tokens = example.tokens[example.prompt_len :]
        rows.append((features, example.states["final"][anchors], next_tokens))
        if (wanted := wanted - len(features)) <= 0:
            break
    device = drafter.norm.weight.device
    features, final, next_tokens = (torch.cat(each).to(device) for each in zip(*rows, strict=True))
    return features.float(), final.float(), next_tokens


def _moments(rows: Tensor, damping: float) -> Tensor:
    """The second moments [D, D] of `rows` [N, D], with a share of their mean on the diagonal."""
    moments = rows.T @ rows / len(rows)
    moments.diagonal().add_(damping * moments.diagonal().mean())
    return moments


def _spread(*parts: Tensor) -> Tensor:
    """A random projection [D, parts * D] that gives the joined rows [N, D] white, unit values."""
    whitenings = []
    for rows in parts:
        variances, axes = torch.linalg.eigh(_moments(rows, WHITENING_FLOOR))
        whitenings.append(axes * variances.rsqrt() @ axes.T)
    whitening = torch.block_diag(*whitenings)
    projection = nn.init.orthogonal_(torch.empty_like(whitening[: parts[0].shape[1]])) @ whitening
    return projection / (torch.cat(parts, dim=1) @ projection.T).square().mean().sqrt()
