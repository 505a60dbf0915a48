"""A transformers model that runs on a host's attention."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forerun.host import FeatureLayer, Ranks, VocabShards
from forerun.models.attention import IMPLEMENTATION, Attention
from forerun.models.experts import choose_experts
from forerun.models.fusion import refresh, speed_up
from forerun.models.internals import times_written
from forerun.models.latent import hook_latent_layers, is_sparse, refresh_widened
from forerun.models.packing import Rights, linear_of, release_files
from forerun.models.quantised import readable, vocab_size_of
from forerun.models.recurrent import hook_recurrent_layers
from forerun.models.rotary import tabulate
from forerun.models.support import probe_layers


class CausalLM:
    """Runs a causal language model over packed rows. It changes the modules that it is given.

    Args:
        is_ours: Whether the weights are ours alone, so that they can be laid out anew.

    Attributes:
        max_positions: The longest sequence that it can run.
        watched: The weights whose writes tell engines of an update.
        head: The whole output head, with a dense `weight` even if it is quantised.
        ranks, shards: Set under tensor parallelism, where a call gives this rank's logits only.
        is_recurrent: Whether some layers carry a state in place of a KV cache.
        is_sparse: Whether its layers need a `SparseAttention`.
        takes_trees: Whether a pass may have a tree's rows.
        cache_shapes: For each attention layer, its `cell_shape`.
        ring_shapes: For each layer that keeps only its recent rows, what it keeps.
        state_shapes: For each recurrent layer, the shapes of a request's window and state.
    """

    def __init__(
        self, model: PreTrainedModel, is_ours: bool, tensor_parallel: bool = False
    ) -> None:
        self.model: Any = model.eval()
        self.config = self.model.config.get_text_config()
        self.decoder = self.model.get_decoder()
        self.dtype: torch.dtype = self.model.dtype
        self.device: torch.device = self.model.device
        self.vocab_size = vocab_size_of(self.model)
        self.max_positions = max_positions(self.config)
        eos = self.model.generation_config.eos_token_id
        self.eos_token_ids: tuple[int, ...] = (eos,) if isinstance(eos, int) else tuple(eos or ())

        self.model.set_attn_implementation(IMPLEMENTATION)
        hook_recurrent_layers(self.decoder, self.config.model_type)
        self.is_sparse = is_sparse(self.config.model_type)
        if not tensor_parallel:
            hook_latent_layers(self.decoder, self.config.model_type)
        elif self.is_sparse:
            raise ValueError(f"tensor_parallel doesn't support {self.config.model_type} models")
        choose_experts(self.decoder)
        probe = probe_layers(self.model, self)
        self.cache_shapes, self.state_shapes = probe.cache_shapes, probe.state_shapes
        self.ring_shapes, self.takes_trees = probe.ring_shapes, not probe.ring_shapes
        self.is_recurrent = bool(self.state_shapes or self.ring_shapes)
        # A tied weight has another reader, such as the embedding, which needs it unpacked.
        uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        speed_up(model, Rights(is_ours, lambda each: is_ours and uses[id(each)] == 1))
        release_files(model)
        tabulate(getattr(self.decoder, "rotary_emb", None), self.max_positions, self.dtype)

        self.head = readable(self.model.get_output_embeddings(), self.dtype, self.device)
        self.ranks = Ranks() if tensor_parallel else None
        self.shards = VocabShards(self.ranks, self.vocab_size, self.device) if self.ranks else None
        if self.shards is not None:
            rows = (tensor[self.shards.tokens] for tensor in self.head.parameters())
            self.model.set_output_embeddings(linear_of(*rows))
        # Our own weights change only in an update, which marks the watched ones as written.
        self.watched: Sequence[Tensor] = list(model.parameters())[: 1 if is_ours else None]
        self._writes = times_written(self.watched)

    @property
    def embedding(self) -> Any:
        """The input embedding, with a dense `weight` even if it is quantised."""
        return readable(self.model.get_input_embeddings(), self.dtype, self.device)

    def refresh(self, always: bool = False) -> None:
        """Renews the packed copies; by default only if torch has counted a write to a weight."""
        if (writes := times_written(self.watched)) != self._writes or always:
            refresh(self.model.modules())
            refresh_widened(self.model)
            self._writes = writes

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
        thread = get_ident()

        def keep(name: FeatureLayer, module: nn.Module, inputs: Any, output: Any) -> None:
            if get_ident() == thread:  # another engine may be running the same modules
                states[name] = (output if isinstance(output, Tensor) else output[0])[0].flatten(1)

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


def max_positions(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer.
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    limit = getattr(config, "max_position_embeddings", None)
    if limit is None:
        raise ValueError(f"a {config.model_type} model doesn't say how many positions it has")
    # Past its original length, LongRoPE changes the frequencies of every row in the batch.
    if longropes := [each for each in ropes if each.get("rope_type") == "longrope"]:
        return min(each["original_max_position_embeddings"] for each in longropes)
    # Users turn YaRN on by adding its parameters alone, as Qwen's model cards tell them to.
    stretched = [
        int(each["factor"] * (each.get("original_max_position_embeddings") or limit))
        for each in ropes
        if each.get("rope_type") == "yarn" and each.get("factor")
    ]
    return max([limit, *stretched])
