"""Published DSpark, DFlash and DFlash 2 checkpoints. docs/drafters.md lists the layouts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from forerun.drafters.convolution import BlockConvolution
from forerun.drafters.dspark import DSparkDrafter
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.formats.dspark_layouts import read_layout
from forerun.drafters.formats.geometry import layer_options
from forerun.drafters.formats.vocabulary import StoredVocabulary
from forerun.drafters.markov import MarkovHead

MASK_EMBEDDING = "mask_embedding"

# How the names of `DSparkDrafter`'s tensors may begin in a file instead.
_SPELLINGS = {
    "markov_head.": ("logit_head.markov_head.", ""),
    "confidence_head.proj.": ("logit_head.confidence_head.proj.", "confidence_proj."),
}
_MARKOV_INPUTS = "markov_head.markov_w1.weight"
_SELECTOR = {
    _MARKOV_INPUTS: "candidate_selector.predecessor_codebook",
    "markov_head.markov_w2.weight": "candidate_selector.successor_codebook",
    "markov_head.hidden_projection.weight": "candidate_selector.hidden_projection.weight",
}


class StoredDSpark(StoredDrafter):
    decoding_type = "DSpark"

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        try:
            self._layout = layout = read_layout(config, source)
            keys, geometry = layout.keys, layout.geometry
            self._options = layer_options(geometry, target.max_positions, source)
            self._check_fit()
            sizes = geometry["vocab_size"], keys.get("draft_vocab_size"), geometry["hidden_size"]
            self._vocabulary = StoredVocabulary(self, *sizes, layout.own_tensors)
            self._read_heads()
        except KeyError as error:
            raise ValueError(f"the config of {source} has no {error}") from None
        if layout.kind != "dspark":
            self.options = {"decoding_type": "DFlash"}

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return (
            any("DSpark" in name or "DFlash" in name for name in config.get("architectures") or [])
            or str(config.get("speculators_model_type")).startswith(("dspark", "dflash"))
            or any(key.startswith(("dspark_", "dflash_")) for key in config)
        )

    def build(self, tensors: Mapping[str, Tensor]) -> DSparkDrafter:
        drafter, keys = self._untrained(), self._layout.keys
        layers = {f"layers.{index}.": layer for index, layer in enumerate(drafter.layers)}
        own = {n: t for n, t in drafter.state_dict().items() if not n.startswith("layers.")}
        if _MARKOV_INPUTS in own:
            own[_MARKOV_INPUTS] = own[_MARKOV_INPUTS].zero_()[: self._vocabulary.size]
        wanted = {self._stored_name(name): slot for name, slot in own.items()}
        self.load(wanted | self._vocabulary.slots(), layers, self._with_layers_adjusted(tensors))

        # Scales and the cap are left out where they are 1 or absent, as each costs a kernel.
        vocabulary = self._vocabulary.build(self._layout.raw_embedding)
        embed, logit_scale = vocabulary.embed, keys.get("logit_scale", 1)
        if (embedding_scale := keys.get("input_embedding_scale", 1)) != 1:
            vocabulary = replace(vocabulary, embed=lambda tokens: embed(tokens) * embedding_scale)
        vocabulary = vocabulary.scaled(keys.get("output_multiplier", 1) * logit_scale)
        drafter.vocabulary = vocabulary.capped(keys.get("final_logit_softcapping"))
        if drafter.markov_head is not None:
            drafter.markov_head.markov_w2.weight *= logit_scale
        return drafter

    def _read_heads(self) -> None:
        keys, source = self._layout.keys, self.source
        self._rank, self._shortlist = keys.get("markov_rank", 0), keys.get("dspark_draft_topk")
        self._markov_kind: Any = keys.get("markov_head_type", "vanilla").lower()
        if self._markov_kind not in ("vanilla", "gated", "rnn"):
            raise ValueError(
                f"{source} has markov_head_type {self._markov_kind!r}, which isn't supported"
            )
        self._convolution = None
        if self._layout.kind == "dflash2":
            self._markov_kind = "selector"
            self._rank, self._shortlist = keys["selector_rank"], keys["selector_top_k"]
        if self._layout.kind == "dflash2" or keys.get("conv_kernel_size"):
            self._convolution = keys["conv_kernel_size"], keys["conv_group_size"]
            if self._options["hidden_size"] % keys["conv_group_size"]:
                raise ValueError(f"the conv_group_size of {source} doesn't divide its hidden_size")
        if self._shortlist is not None and not 0 < self._shortlist <= self._vocabulary.draft_size:
            key = "selector_top_k" if self._markov_kind == "selector" else "dspark_draft_topk"
            raise ValueError(f"{source} has {key} {self._shortlist}, out of range")

    def _untrained(self) -> DSparkDrafter:
        layout, keys, options, target = self._layout, self._layout.keys, self._options, self.target
        width, rank, markov, confidence_inputs = options["hidden_size"], self._rank, None, 0
        if rank:
            # Its input covers the target's padding, which a prompt may hold.
            sizes = target.vocab_size, self._vocabulary.draft_size
            markov = MarkovHead(self._markov_kind, rank, width, *sizes)
        if keys.get("enable_confidence_head"):
            confidence_inputs = width + rank * keys.get("confidence_head_with_markov", True)
        has_sinks = keys.get("attention_sink_bias", keys.get("add_swa_attention_sink_bias"))
        spec = LayerSpec("qwen3", options, 0, sinks=bool(has_sinks))
        spec = replace(spec, filtered=self._convolution is not None)
        layers, convolutions = [], []
        for index, (causal, window) in enumerate(zip(layout.causal, layout.windows, strict=True)):
            own = replace(spec, index=index, causal=causal, window=window)
            if layout.anchored and window is not None:
                own = replace(own, window=window + 1, anchored=True)  # the anchor counts here
            layers.append(target.make_layer(own))
            if self._convolution is not None:
                convolutions.append([BlockConvolution(width, *self._convolution) for _ in range(2)])
        drafter = DSparkDrafter(
            layers,
            target.vocabulary(),
            layout.block,
            hidden_size=width,
            feature_layers=layout.feature_layers,
            max_positions=target.max_positions,
            markov_head=markov,
            shortlist=self._shortlist,
            confidence_inputs=confidence_inputs,
            convolutions=convolutions,
            has_mask_embedding=MASK_EMBEDDING in self.names,
            eps=options["rms_norm_eps"],
        )
        return target.place(drafter)

    def _stored_name(self, name: str) -> str:
        """What this checkpoint calls one of the drafter's tensors outside the host's layers."""
        names = [name]
        if name.startswith("convolutions."):
            _, layer, sublayer, tensor = name.split(".", 3)
            names = [f"layers.{layer}.{('attention', 'mlp')[int(sublayer)]}_conv.{tensor}"]
        elif self._markov_kind == "selector" and name in _SELECTOR:
            names = [_SELECTOR[name], _SELECTOR[name] + ".weight"]
        elif prefix := next(filter(name.startswith, _SPELLINGS), None):
            names += [other + name.removeprefix(prefix) for other in _SPELLINGS[prefix]]
        return next((each for each in names if each in self.names), names[0])

    def _with_layers_adjusted(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Folds two keys into the weights, so that a host's layers needn't know of them."""
        keys, size = self._layout.keys, self._options["head_dim"]
        adjusted = {name: tensors[name] for name in self.names}
        for name, tensor in adjusted.items():
            part = name.rpartition(".self_attn.")[2].partition(".")[0]
            if part == "v_proj" and "attention_value_scale" in keys:
                adjusted[name] = tensor * keys["attention_value_scale"]
            rotates = part in ("q_proj", "k_proj", "q_norm", "k_norm") and len(tensor) % size == 0
            if rotates and not keys.get("is_neox_style", True):
                # Neighbouring channels rotate together there, and the two halves of a head here.
                pairs = tensor.unflatten(0, (-1, size // 2, 2))
                adjusted[name] = pairs.transpose(1, 2).flatten(0, 2)
        return adjusted

    def _check_fit(self) -> None:
        source, layout, target = self.source, self._layout, self.target.config
        width, depth = layout.geometry["hidden_size"], target.num_hidden_layers
        for name, theirs, ours in [
            ("hidden size", layout.keys.get("target_hidden_size", width), target.hidden_size),
            ("layer count", layout.keys.get("num_target_layers", depth), depth),
        ]:
            if theirs != ours:
                raise ValueError(f"{source} is for a target whose {name} is {theirs}, not {ours}")
        if width != target.hidden_size:
            raise ValueError(
                f"{source} has a target_hidden_size other than its hidden_size, which isn't "
                "supported"
            )
        if not all(-1 <= layer < depth for layer in layout.feature_layers):
            raise ValueError(
                f"{source} reads layers {layout.feature_layers} of a target with {depth}"
            )
        if not 0 <= layout.block.mask_token_id < layout.geometry["vocab_size"]:
            raise ValueError(
                f"{source} has mask_token_id {layout.block.mask_token_id}, out of range"
            )
