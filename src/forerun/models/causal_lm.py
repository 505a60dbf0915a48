"""A transformers model that runs on a host's attention."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from forerun.host import FeatureLayer, Ranks, VocabShards
from forerun.models.attention import IMPLEMENTATION, Attention
from forerun.models.fusion import speed_up
from forerun.models.packing import linear_of
from forerun.models.recurrent import hook_recurrent_layers
from forerun.models.support import probe_layers


class CausalLM:
    """Runs a causal language model over packed rows. It changes the modules that it is given.

    Args:
        may_move: Whether the weights are ours alone, so that they can be laid out anew.

    Attributes:
        source: The model's hub id or folder, if it has one.
        max_positions: The longest sequence that it can run.
        head: The whole output head.
        ranks, shards: Set under tensor parallelism, where a call gives this rank's logits only.
        is_recurrent: Whether some layers carry a state in place of a KV cache.
        cache_shapes: For each attention layer, its cache cell: (KV heads, key size + value size).
        state_shapes: For each recurrent layer, the shapes of a request's window and state.
    """

    def __init__(
        self, model: PreTrainedModel, may_move: bool, tensor_parallel: bool = False
    ) -> None:
        self.model: Any = model.eval()
        self.source: str = self.model.name_or_path
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        self.dtype: torch.dtype = self.model.dtype
        self.device: torch.device = self.model.device
        self.vocab_size: int = self.model.get_output_embeddings().weight.shape[0]
        self.max_positions = _max_positions(self.config)
        eos = self.model.generation_config.eos_token_id
        self.eos_token_ids: tuple[int, ...] = (eos,) if isinstance(eos, int) else tuple(eos or ())

        self.model.set_attn_implementation(IMPLEMENTATION)
        hook_recurrent_layers(self.decoder, self.config.model_type)
        _choose_experts(self.model)
        probe = probe_layers(self.model, self)
        self.cache_shapes, self.state_shapes = probe.cache_shapes, probe.state_shapes
        self.is_recurrent = bool(self.state_shapes)
        speed_up(self.model, may_move)

        self.head: Any = self.model.get_output_embeddings()
        self.ranks = Ranks() if tensor_parallel else None
        self.shards = VocabShards(self.ranks, self.vocab_size, self.device) if self.ranks else None
        if self.shards is not None:
            rows = (tensor[self.shards.tokens] for tensor in self.head.parameters())
            self.model.set_output_embeddings(linear_of(*rows))

    def __call__(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        logit_rows: Tensor,
        features: Sequence[FeatureLayer] = ("final",),
    ) -> tuple[Tensor, Tensor]:
        """Runs T rows, and returns their joined features [T, F] and the logits [R, V]."""
        states: dict[FeatureLayer, Tensor] = {}

        def keep(name: FeatureLayer, module: nn.Module, inputs: Any, output: Any) -> None:
            states[name] = (output if isinstance(output, Tensor) else output[0])[0]

        with ExitStack() as hooks:
            for name in features:
                hooks.enter_context(self._module(name).register_forward_hook(partial(keep, name)))
            output = self.model(
                input_ids=input_ids[None],
                position_ids=positions[None],
                use_cache=False,
                logits_to_keep=logit_rows,
                attn_metadata=attention,
            )
        joined = [states[name] for name in features]
        return joined[0] if len(joined) == 1 else torch.cat(joined, dim=1), output.logits[0]

    def _module(self, feature: FeatureLayer) -> nn.Module:
        if feature == "final":
            return self.decoder
        return self.model.get_input_embeddings() if feature < 0 else self.decoder.layers[feature]


def _choose_experts(model: PreTrainedModel) -> None:
    """Gives MoE layers an implementation with fixed shapes, in place of the loop over experts."""
    stacks = [
        weight
        for module in model.modules()
        if hasattr(module, "has_gate")
        for weight in module.parameters(recurse=False)
    ]
    if not stacks:
        return
    # A grouped product takes no float64, and only rows of whole 16-byte words.
    if any(
        stack.dtype == torch.float64 or size * stack.dtype.itemsize % 16
        for stack in stacks
        for size in stack.shape[1:]
    ):
        model.set_experts_implementation("batched_mm")
    elif model.config.get_text_config()._experts_implementation == "eager":
        model.set_experts_implementation(
            "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
        )


def _max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE changes the frequencies of every row in the batch.
    limits = [
        each["original_max_position_embeddings"]
        for each in (rope, *rope.values())
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    ]
    limit = min(limits, default=getattr(config, "max_position_embeddings", None))
    if limit is None:
        raise ValueError(f"a {config.model_type} model doesn't say how many positions it has")
    return limit
