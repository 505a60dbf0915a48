"""The EAGLE-3 drafter that `forerun distill` fits: its shape, its first weights and its files."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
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
CODE_SHARE = 0.4
MATCH_SCORE = 8.0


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
    """Starts the drafter with the two habits of attention that a short run doesn't find.

    Half the heads attend to their own row, which is the only way for its token to reach the MLP.
    The others attend to the rows whose own token is this row's next, and so can copy from the text.
    """
    features, final, tokens, next_tokens = _sample(drafter, examples)
    embedded, own = (
        drafter.embedding_norm(drafter.vocabulary.embed(each).float())
        for each in (next_tokens, tokens)
    )
    to_code, width = _spread(embedded), final.shape[1]
    code = own @ to_code.T

    scales = drafter.normalise(features).square().mean(0).add(1e-6).rsqrt()
    for norm, scale in zip(drafter.fc_norm, scales.chunk(len(drafter.fc_norm)), strict=True):
        norm.get_parameter("weight").copy_(scale)
    # The final state is what later draft steps are given. The code says what the row's token is.
    wanted = final + code * CODE_SHARE * final.square().mean().sqrt()
    drafter.get_parameter("fc.weight").copy_(_fit(drafter.normalise(features), wanted))
    hidden = drafter.hidden_norm(drafter.project(features))

    weights, head_size = drafter.layers[0].state_dict(), math.gcd(width, MAX_HEAD_SIZE)
    queries, keys, values = (weights[f"self_attn.{name}_proj.weight"] for name in "qkv")
    channels = torch.arange(width, device=final.device)
    is_self = channels < width // head_size // 2 * head_size
    queries[is_self] = keys[is_self] = _spread(embedded, hidden)[is_self]
    # RoPE barely turns these channels, so they match at any distance.
    is_slow = ~is_self & (channels % (head_size // 2) >= head_size // 4)
    gain = (2 * MATCH_SCORE / head_size**0.5) ** 0.5
    queries[is_slow] = F.pad(to_code, (0, width))[is_slow] * gain
    keys[is_slow] = F.pad(_fit(hidden, code), (width, 0))[is_slow] * gain
    values[:, :width] = _spread(embedded)
    values[:, width:] /= 2


def save_eagle3(
    folder: Path,
    record: Eagle3Record,
    drafter: Eagle3Drafter,
    target: Target,
    token_ids: Tensor,
    logit_scale: float,
) -> None:
    """Writes the speculators layout, with its weights in bfloat16."""
    weights = {STORED_NAMES.get(name, name): each for name, each in drafter.state_dict().items()}
    weights[EMBEDDING] = target.embedding.weight
    weights[HEAD] = target.head.weight[token_ids] * logit_scale
    tensors = {name: each.to("cpu", torch.bfloat16) for name, each in weights.items()}
    if len(token_ids) < target.vocab_size:
        tensors["d2t"] = token_ids.cpu() - torch.arange(len(token_ids))
        tensors["t2d"] = torch.isin(torch.arange(target.vocab_size), token_ids.cpu())
    # `save_file` would make a file that only its owner can read.
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))
    text = json.dumps(record.config, indent=2) + "\n"
    (folder / "config.json").write_text(text, encoding="utf-8")


def _sample(drafter: Eagle3Drafter, examples: Sequence[Example]) -> tuple[Tensor, ...]:
    """The features, final states, tokens and next tokens of some anchors."""
    layers, rows = drafter.wiring.feature_layers, []
    # The fit needs several rows for each of its inputs.
    wanted = max(SAMPLE_ROWS, 8 * len(layers) * examples[0].states["final"].shape[1])
    for example in examples:
        anchors = slice(example.prompt_len - 1, -1)
        features = torch.cat([example.states[layer][anchors] for layer in layers], dim=1)
        tokens = example.tokens[anchors], example.tokens[example.prompt_len :]
        rows.append((features, example.states["final"][anchors], *tokens))
        if (wanted := wanted - len(features)) <= 0:
            break
    device = drafter.norm.weight.device
    features, final, *ids = (torch.cat(each).to(device) for each in zip(*rows, strict=True))
    return features.float(), final.float(), *ids


def _moments(rows: Tensor, damping: float) -> Tensor:
    """The second moments [D, D] of `rows` [N, D], with a share of their mean on the diagonal."""
    moments = rows.T @ rows / len(rows)
    moments.diagonal().add_(damping * moments.diagonal().mean())
    return moments


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The weight [out, in] of the ridge regression of `outputs` [N, out] on `inputs` [N, in]."""
    return torch.linalg.solve(_moments(inputs, RIDGE), inputs.T @ outputs / len(inputs)).T


def _spread(*parts: Tensor) -> Tensor:
    """A random projection [D, parts * D] that gives the joined rows [N, D] white, unit values."""
    whitenings = []
    for rows in parts:
        variances, axes = torch.linalg.eigh(_moments(rows, WHITENING_FLOOR))
        whitenings.append(axes * variances.rsqrt() @ axes.T)
    whitening = torch.block_diag(*whitenings)
    projection = nn.init.orthogonal_(torch.empty_like(whitening[: parts[0].shape[1]])) @ whitening
    return projection / (torch.cat(parts, dim=1) @ projection.T).square().mean().sqrt()
