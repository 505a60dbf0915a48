"""Loading a target across ranks, by transformers' own tensor-parallel plan."""

import os

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, PreTrainedModel
from transformers.distributed import DistributedConfig

from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.pretrained import load_pretrained
from forerun.models.quantised import options_of
from forerun.models.recurrent import HYBRIDS


def load_sharded(source: Checkpoint, dtype: torch.dtype | None) -> PreTrainedModel:
    """This rank's share of the layers. The embedding and the head stay whole, for the drafter."""
    if "WORLD_SIZE" not in os.environ:
        raise ValueError("tensor_parallel needs a program that torchrun has launched")
    config = AutoConfig.from_pretrained(**source.pretrained_arguments)
    text_config = config.get_text_config()
    if text_config.model_type in HYBRIDS or options_of(config):
        raise ValueError("tensor_parallel isn't supported for hybrid or quantised models")
    if not text_config.base_model_tp_plan:
        raise ValueError(f"transformers has no tensor-parallel plan for {text_config.model_type}")
    model = load_pretrained(source, dtype, distributed_config=DistributedConfig(tp_plan="auto"))

    wholes: dict[int, nn.Parameter] = {}  # tied weights stay tied
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        # transformers has wrapped `forward` in the collectives that its plan needs.
        vars(module).pop("forward", None)
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) not in wholes:
                wholes[id(weight)] = nn.Parameter(whole(weight), requires_grad=False)
            setattr(module, name, wholes[id(weight)])
    return model.requires_grad_(False)


def whole(weight: Tensor) -> Tensor:
    """All of a weight that may be sharded. Every rank must ask for it."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight
