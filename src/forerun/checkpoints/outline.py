"""A target that another engine runs."""

import copy
from typing import Any

from accelerate import init_empty_weights
from torch import Tensor, nn

from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.pretrained import choose_class
from forerun.checkpoints.target import Target
from forerun.models.attention import IMPLEMENTATION
from forerun.models.causal_lm import max_positions
from forerun.models.experts import choose_experts
from forerun.models.internals import model_from_config
from forerun.models.latent import is_sparse


class TargetOutline(Target):
    """All of a target that loading a drafter takes: transformers' modules, with no layer's weights.

    Args:
        config: transformers' config of the model.
        embedding, head: [V, hidden size], the weights. They are shared, and not copied.
    """

    def __init__(self, source: Checkpoint, config: Any, embedding: Tensor, head: Tensor) -> None:
        if is_sparse(model_type := config.get_text_config().model_type):
            raise ValueError(f"a {model_type} model's drafters run only in Forerun's own engine")
        self.source, self.origin, self.ring_shapes = source, None, {}
        self.dtype, self.device, self.vocab_size = embedding.dtype, embedding.device, len(head)
        model_class, config = choose_class(copy.deepcopy(config), source)
        with init_empty_weights(include_buffers=False), self.device:
            self.model = model_from_config(model_class, config, self.dtype)
        self.config, self.decoder = self.model.config.get_text_config(), self.model.get_decoder()
        self.max_positions = max_positions(self.config)
        # Drafters copy the norms, and then fill their copies.
        for module in self.decoder.modules():
            if getattr(getattr(module, "weight", None), "ndim", None) == 1:
                module.to_empty(device=self.device)
        self.head = self.model.get_output_embeddings()
        if self.head.bias is not None:
            raise ValueError(f"{source} has a bias in its head, which a drafter can't borrow")
        self.head.weight = nn.Parameter(head, requires_grad=False)
        self.model.get_input_embeddings().weight = nn.Parameter(embedding, requires_grad=False)
        self.model.set_attn_implementation(IMPLEMENTATION)
        choose_experts(self.decoder)
