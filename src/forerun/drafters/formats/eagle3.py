"""EAGLE-3 and P-EAGLE checkpoints: SafeAILab's and SpecForge's, speculators' and ModelOpt's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor

from forerun.drafters.eagle3 import Eagle3Drafter, Eagle3Wiring
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.formats.geometry import layer_options
from forerun.drafters.formats.vocabulary import EMBEDDING, HEAD, StoredVocabulary
from forerun.host import FeatureLayer

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
GEOMETRY = "transformer_layer_config"
# The first layer's norms are the drafter's own, so that a host's layer needs only the one input.
STORED_NAMES = {
    "embedding_norm.weight": "layers.0.input_layernorm.weight",
    "hidden_norm.weight": "layers.0.hidden_norm.weight",
}
_OLDER_PREFIXES = {
    "layers.0.": "midlayer.",
    "fc_norm.0.": "aux_norm_low.",
    "fc_norm.1.": "aux_norm_mid.",
    "fc_norm.2.": "aux_norm_high.",
}
_SYNONYMS = {
    "use_aux_norm": "fc_norm",
    "return_hidden_post_norm": "norm_output",
    "pard_token": "mask_token_id",
    "ptd_token_id": "mask_token_id",
}
# Any other value of these keys asks for a network that we don't build.
_ONLY = {
    "bias": False,
    "eh_proj_before_attn": False,
    "kv_lora_rank": None,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def default_feature_layers(num_layers: int) -> tuple[int, ...]:
    """What every layout and engine reads where a config names no layers."""
    return 1, num_layers // 2 - 1, num_layers - 4


class StoredEagle3(StoredDrafter):
    decoding_type = "Eagle3"

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        # One view of the keys, wherever a layout nests them. Null means the same as absent.
        nested = config.get("eagle_config") or {}
        parts = config, config.get(GEOMETRY) or {}, nested
        keys = {key: value for part in parts for key, value in part.items() if value is not None}
        for synonym, name in _SYNONYMS.items():
            if keys.get(synonym, False) is not False:
                keys[name] = keys[synonym]
        self._keys = keys
        try:
            self._check_keys()
            self._layer_options = layer_options(keys, target.max_positions, source)
            self._layer_options["mlp_bias"] = keys.get("mlp_bias", False)
            self._wiring = self._read_wiring()
            self._specs = [self._spec(index) for index in range(keys["num_hidden_layers"])]
            self._vocabulary = self._read_vocabulary()
            self._check_fit()
        except KeyError as error:
            raise ValueError(f"the config of {source} has no {error}") from None
        proposals = (config.get("speculators_config") or {}).get("proposal_methods") or [{}]
        if "speculative_tokens" in proposals[0]:
            self.options = {"max_draft_len": proposals[0]["speculative_tokens"]}

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        kinds = [*(config.get("architectures") or []), config.get("speculators_model_type")]
        is_named = re.search("eagle3|peagle", str(kinds), re.IGNORECASE)
        return bool(is_named) or "midlayer.hidden_norm.weight" in names

    def untrained(self) -> Eagle3Drafter:
        """With the target's whole vocabulary, and weights that are yet to be filled."""
        target = self.target
        drafter = Eagle3Drafter(
            [target.make_layer(spec) for spec in self._specs],
            target.vocabulary(),
            self._wiring,
            hidden_size=self._keys["hidden_size"],
            target_hidden_size=target.config.hidden_size,
            target_layers=target.config.num_hidden_layers,
            max_positions=target.max_positions,
            eps=self._layer_options["rms_norm_eps"],
        )
        return target.place(drafter)

    def build(self, tensors: Mapping[str, Tensor]) -> Eagle3Drafter:
        drafter = self.untrained()
        layers = {self._stored(f"layers.{i}."): layer for i, layer in enumerate(drafter.layers)}
        wanted = {
            self._stored(STORED_NAMES.get(name, name)): slot
            for name, slot in drafter.state_dict().items()
            if not name.startswith("layers.")
        }
        self.load(wanted | self._vocabulary.slots(), layers, tensors)
        drafter.vocabulary = self._vocabulary.build()
        return drafter

    def _stored(self, name: str) -> str:
        """A name or a prefix, as this checkpoint spells it."""
        for usual, older in _OLDER_PREFIXES.items():
            if name.startswith(usual) and any(each.startswith(older) for each in self.names):
                return older + name.removeprefix(usual)
        return name

    def _check_keys(self) -> None:
        for key, only in _ONLY.items():
            if (value := self._keys.get(key, only)) != only:
                raise ValueError(f"{self.source} has {key}={value!r}, which isn't supported")
        if self._keys.get("model_type", "llama") not in ("llama", "qwen3"):
            raise ValueError(
                f"{self.source} has layers of model_type {self._keys['model_type']!r}, and an "
                "EAGLE-3 drafter can have only llama or qwen3"
            )

    def _read_wiring(self) -> Eagle3Wiring:
        keys = self._keys
        given: dict[str, Any] = {
            field.name: keys[field.name] for field in fields(Eagle3Wiring) if field.name in keys
        }
        is_parallel = "mask_hidden" in self.names or keys.get("speculators_model_type") == "peagle"
        given["mask_token_id"] = keys["mask_token_id"] if is_parallel else None
        given["feature_layers"] = self._feature_layers()
        return Eagle3Wiring(**given)

    def _read_vocabulary(self) -> StoredVocabulary:
        keys, target = self._keys, self.target.config
        # P-EAGLE trains its embedding. A head that is tied to one is the target's only if that is.
        required = [EMBEDDING] * (self._wiring.mask_token_id is not None)
        if keys.get("tie_word_embeddings") and not getattr(target, "tie_word_embeddings", True):
            required.append(HEAD)
        sizes = keys["vocab_size"], keys.get("draft_vocab_size"), keys["hidden_size"]
        return StoredVocabulary(self, *sizes, required)

    def _feature_layers(self) -> tuple[FeatureLayer, ...]:
        """Zero-based, each meaning that layer's output."""
        keys, target = self._keys, self.target.config
        if not keys.get("use_aux_hidden_state", True):
            return ("final",)
        if inputs := self.config.get(LAYER_IDS) or keys.get("layer_ids"):
            return tuple(layer - 1 for layer in inputs)
        if outputs := keys.get(LAYER_IDS) or keys.get("target_layer_ids"):
            if "next_layer_regular" in keys:  # ModelOpt joins them in the order that they run
                return tuple(sorted(outputs))
            # Drafters for Kimi and DeepSeek come both ways, which SGLang tells apart like this.
            are_inputs = getattr(target, "kv_lora_rank", None) is not None and outputs[0] != 1
            return tuple(layer - are_inputs for layer in outputs)
        return default_feature_layers(target.num_hidden_layers)

    def _spec(self, index: int) -> LayerSpec:
        keys = self._keys
        # SpecForge builds Llama's layers under any model_type, so the tensors decide.
        family = (
            "qwen3" if self._stored("layers.0.self_attn.q_norm.weight") in self.names else "llama"
        )
        slides = keys.get("layer_types", [])[index : index + 1] == ["sliding_attention"]
        window = keys["sliding_window"] if slides else None
        inputs = None if index else 2 * keys["hidden_size"]
        return LayerSpec(family, self._layer_options, index, True, window, inputs)

    def _check_fit(self) -> None:
        source, keys, wiring, target = self.source, self._keys, self._wiring, self.target.config
        width = keys.get("target_hidden_size", keys["hidden_size"])
        if width != target.hidden_size:
            raise ValueError(
                f"{source} is for a target whose hidden size is {width}, not {target.hidden_size}"
            )
        depth, layers = target.num_hidden_layers, wiring.feature_layers
        if not all(layer == "final" or -1 <= layer < depth for layer in layers):
            raise ValueError(f"{source} reads layers {list(layers)} of a target with {depth}")
        if not 0 <= (wiring.mask_token_id or 0) < keys["vocab_size"]:
            raise ValueError(f"{source} has mask_token_id {wiring.mask_token_id}, out of range")
