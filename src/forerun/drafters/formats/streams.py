"""The drafter that a DeepSeek-V4 checkpoint has under `mtp.`: DSpark, or the preview's MTP."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from forerun.drafters.dspark import BlockShape
from forerun.drafters.formats.base import LayerSpec, TargetParts
from forerun.drafters.formats.mtp import StoredMTP
from forerun.drafters.markov import MarkovHead
from forerun.drafters.streams import StreamDSparkDrafter, StreamMTPDrafter

Parts = dict[str, nn.Module]
"""Modules outside the host's layers, by what their tensors' stored names begin with."""


class StoredStreams(StoredMTP):
    """A host's layers take and give [T, streams * hidden size], and its features are as wide."""

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        super().__init__(config, names, target, source)
        if "dspark_block_size" in config:
            # These files still declare the preview's one MTP layer.
            self.decoding_type, self.options, self.declared = "DSpark", {}, None

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return config.get("model_type") == "deepseek_v4"

    def build(self, tensors: Mapping[str, Tensor]) -> Any:
        if not self.num_modules:
            raise ValueError(f"{self.source} has no {self.decoding_type} tensors under `mtp.`")
        drafter, layers, parts = self._dspark() if self.decoding_type == "DSpark" else self._mtp()
        self.target.place(drafter)
        wanted: dict[str, Tensor] = {}
        for prefix, part in parts.items():
            wanted |= part.to(self.target.device).state_dict(prefix=prefix)
        self.load(wanted, {f"mtp.{index}.": layer for index, layer in enumerate(layers)}, tensors)
        return drafter

    def _mtp(self) -> tuple[nn.Module, list[Any], Parts]:
        target = self.target
        if fault := self.disagreement():
            raise ValueError(fault)
        if self.num_modules > 1:
            raise ValueError(
                f"{self.source} has {self.num_modules} modules under `mtp.`, but no "
                "dspark_block_size in config.json. DeepSeek-V4's MTP has one"
            )
        (layer,) = self._make_layers(0).values()
        drafter = StreamMTPDrafter(layer, target.vocabulary(), target.config, target.max_positions)
        parts: Parts = {"mtp.0.hc_head_": drafter.merge, "mtp.0.norm.": drafter.norm}
        for name in ("enorm", "hnorm", "e_proj", "h_proj"):
            parts[f"mtp.0.{name}."] = drafter.layers[0].get_submodule(name)
        return drafter, [layer], parts

    def _dspark(self) -> tuple[nn.Module, list[Any], Parts]:
        target, config, vocab_size = self.target, self.target.config, self.target.vocab_size
        size, mask_token, features, rank = (
            self._required(f"dspark_{key}")
            for key in ("block_size", "noise_token_id", "target_layer_ids", "markov_rank")
        )
        if not all(0 <= layer < config.num_hidden_layers for layer in features):
            raise ValueError(
                f"{self.source} reads layers {features} of a target with {config.num_hidden_layers}"
            )
        if not 0 <= mask_token < vocab_size:
            raise ValueError(f"{self.source} has dspark_noise_token_id {mask_token}, out of range")
        # Every row sees the same `sliding_window` positions before the block.
        options = self._family.layer_options(config, 0)
        options["sliding_window"] = config.sliding_window + 1
        spec = LayerSpec(None, options, 0, causal=False, anchored=True)
        layers = [target.make_layer(spec) for _ in range(self.num_modules)]
        markov = MarkovHead("vanilla", rank, config.hidden_size, vocab_size, vocab_size)
        drafter = StreamDSparkDrafter(
            layers,
            target.vocabulary(),
            config,
            target.max_positions,
            block=BlockShape(size, mask_token),
            feature_layers=features,
            markov_head=markov,
        )
        last = f"mtp.{len(layers) - 1}."
        parts: Parts = {
            "mtp.0.main_proj.": drafter.fc,
            "mtp.0.main_norm.": drafter.hidden_norm,
            f"{last}hc_head_": drafter.norm,
            f"{last}norm.": drafter.head_norm,
            f"{last}markov_head.": markov,
            f"{last}confidence_head.": drafter.confidence_head,
        }
        return drafter, layers, parts

    def _required(self, key: str) -> Any:
        if key not in self.config:
            raise ValueError(f"the config of {self.source} has no {key!r}")
        return self.config[key]
