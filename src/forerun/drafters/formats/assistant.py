"""Google's assistants for Gemma 4, as transformers stores them."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forerun.drafters.assistant import AssistantDrafter, ClusteredHead
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.vocabulary import Vocabulary

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
# These ask for parts that no assistant has, which transformers refuses too.
_REFUSED = ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp")


class StoredAssistant(StoredDrafter):
    """Its config may also hold `suppress_tokens`, from the checkpoint's generation config."""

    decoding_type = "Gemma4Assistant"

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        try:
            self._text = text = config["text_config"]
            self._width, self._eps = text["hidden_size"], text["rms_norm_eps"]
            self._check_fit()
            self._caches = [self._target_cache(kind) for kind in text["layer_types"]]
        except KeyError as error:
            raise ValueError(f"the config of {source} has no {error}") from None
        if key := next(filter(text.get, _REFUSED), None):
            raise ValueError(f"{source} has {key}={text[key]!r}, which isn't supported")

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return config.get("model_type") in MODEL_TYPES

    def build(self, tensors: Mapping[str, Tensor]) -> AssistantDrafter:
        config, text, target = self.config, self._text, self.target
        vocab_size = target.vocab_size
        options = {**text, "num_kv_shared_layers": len(self._caches)}
        family = config["model_type"].replace("assistant", "text")
        layers = [
            target.make_layer(LayerSpec(family, options, index, target_cache=cache))
            for index, cache in enumerate(self._caches)
        ]
        drafter = AssistantDrafter(
            layers,
            self._caches,
            target.vocabulary(),
            hidden_size=self._width,
            target_hidden_size=target.config.hidden_size,
            eps=self._eps,
        )
        if is_clustered := config.get("use_ordered_embeddings"):
            sizes = config.get("num_centroids", 2048), config.get("centroid_intermediate_top_k", 32)
            drafter.masked_embedding = ClusteredHead(self._width, vocab_size, *sizes)
        own = target.place(drafter).state_dict()
        own["model.norm.weight"] = own.pop("norm.weight")
        wanted = {name: slot for name, slot in own.items() if not name.startswith("layers.")}
        # The embedding serves only as the head, and not even as that where the two aren't tied.
        weight = torch.empty(vocab_size, self._width, dtype=target.dtype, device=target.device)
        wanted["model.embed_tokens.weight"] = weight
        if "lm_head.weight" in self.names or not config.get("tie_word_embeddings", True):
            wanted["lm_head.weight"] = weight = torch.empty_like(weight)
        prefixes = {f"model.layers.{index}.": layer for index, layer in enumerate(layers)}
        self.load(wanted, prefixes, tensors)

        head: Callable[[Tensor], Tensor]
        if is_clustered:
            head = partial(drafter.get_submodule("masked_embedding"), weight)
        else:
            plain = Vocabulary(target.embedding, target.linear(weight))
            head = plain.capped(text.get("final_logit_softcapping")).head
        if suppressed := config.get("suppress_tokens"):
            head = partial(_without, torch.tensor(suppressed, device=target.device), head)
        drafter.vocabulary = Vocabulary(target.embedding, head)
        return drafter

    def _check_fit(self) -> None:
        source, target = self.source, self.target
        if not target.config.model_type.startswith("gemma4"):
            raise ValueError(f"{source} is for Gemma 4, not for a {target.config.model_type} model")
        for name, theirs, ours in [
            ("hidden size", self.config["backbone_hidden_size"], target.config.hidden_size),
            ("vocabulary", self._text["vocab_size"], target.vocab_size),
        ]:
            if theirs != ours:
                raise ValueError(f"{source} is for a target whose {name} is {theirs}, not {ours}")
        if not all(
            0 <= each < target.vocab_size for each in self.config.get("suppress_tokens") or ()
        ):
            raise ValueError(f"{source} has suppress_tokens that are out of range")

    def _target_cache(self, kind: str) -> int:
        """The target's last layer of that type to compute keys of its own."""
        config = self.target.config
        own = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
        layers = [index for index in range(own) if config.layer_types[index] == kind]
        if not layers:
            raise ValueError(f"{self.source} reads a {kind} layer, and the target has none")
        return layers[-1]


def _without(tokens: Tensor, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    return head(hidden).index_fill_(-1, tokens, -torch.inf)
