"""Random targets, drafters and prompts, made directly on the device."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from benchmarks.step.cases import Size
from forerun import DecodingConfig, DSparkDecodingConfig, MTPDecodingConfig
from forerun.checkpoints.target import Target
from forerun.drafters import BlockShape, DSparkDrafter, LayerSpec, MarkovHead, MTPDrafter, MTPModule
from forerun.models.fusion import speed_up
from forerun.models.layers import make_layer
from forerun.models.parts import TransformersParts

# Forcing can accept only drafts that exist. With flat logits, an n-gram would find no match and a
# tree would stay shallow, so a few tokens get widely spread logits, and one of them always wins.
COMMON_TOKENS = 32
COMMON_LOGIT_STD = 16.0
DSPARK_BLOCK = BlockShape(size=7, mask_token_id=COMMON_TOKENS)


@torch.no_grad()
def random_model(size: Size, device: str) -> PreTrainedModel:
    torch.manual_seed(0)
    config = Qwen3Config(**size.target, tie_word_embeddings=False, eos_token_id=None)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight[:COMMON_TOKENS].normal_(std=COMMON_LOGIT_STD / config.hidden_size**0.5)
    return model.eval()


def random_prompts(batch: int, length: int) -> list[list[int]]:
    """Each has every common token, in an order of its own."""
    draws = torch.rand(batch, length, generator=torch.Generator().manual_seed(0))
    return (draws.argsort() % COMMON_TOKENS).tolist()


def random_drafter(config: DecodingConfig | None, target: Target, size: Size) -> nn.Module | None:
    """It drafts over the target's whole vocabulary, as published drafters do."""
    torch.manual_seed(1)
    with target.device:
        if isinstance(config, MTPDecodingConfig):
            drafter = _mtp(target, config.max_draft_len if config.use_mtp_vanilla else 1)
        elif isinstance(config, DSparkDecodingConfig):
            drafter = _dspark(target, size)
        else:
            return None
    speed_up(drafter.to(target.dtype).eval().requires_grad_(False))
    return drafter


def _mtp(target: Target, num_layers: int) -> MTPDrafter:
    width = target.config.hidden_size
    layers = [
        MTPModule(make_layer(target, LayerSpec(None, {}, 0)), width) for _ in range(num_layers)
    ]
    return MTPDrafter(layers, TransformersParts(target).vocabulary(), target.max_positions)


def _dspark(target: Target, size: Size) -> DSparkDrafter:
    width, vocab_size = target.config.hidden_size, target.vocab_size
    specs = [LayerSpec("qwen3", size.target, i, causal=False) for i in range(size.dspark_layers)]
    return DSparkDrafter(
        [make_layer(target, spec) for spec in specs],
        TransformersParts(target).vocabulary(),
        DSPARK_BLOCK,
        hidden_size=width,
        feature_layers=size.dspark_features,
        max_positions=target.max_positions,
        markov_head=MarkovHead("vanilla", size.markov_rank, width, vocab_size, vocab_size),
        confidence_inputs=width + size.markov_rank,
    )
