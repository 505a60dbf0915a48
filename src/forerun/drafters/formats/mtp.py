"""Published MTP layers, in a whole checkpoint or in one that has only them."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from forerun.checkpoints.families import MTPFamily, family_of
from forerun.drafters.formats.base import LayerSpec, StoredDrafter, TargetParts
from forerun.drafters.mtp import LayerStack, MTPDrafter, MTPModule

DEFAULT_EAGLE_DRAFTS = 3

# transformers stacks these over the experts, and joins the gate's and the up projection.
_STACKED = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
}


def default_options(num_modules: int) -> dict[str, Any]:
    return {"max_draft_len": DEFAULT_EAGLE_DRAFTS} if num_modules == 1 else {}


class StoredMTP(StoredDrafter):
    """Modules whose layers and norms are of the target's own classes.

    Args:
        family: How the layers are stored. By default, as the target's model type has them.

    Attributes:
        num_modules: How many modules have tensors.
        declared: How many `config.json` claims, if it says.
    """

    decoding_type = "MTP"

    def __init__(
        self,
        config: Mapping[str, Any],
        names: Collection[str],
        target: TargetParts,
        source: str,
        family: MTPFamily | None = None,
    ) -> None:
        text_config = config.get("text_config") or config
        model_type = target.config.model_type
        family = family or family_of(model_type)
        if family is None:
            raise ValueError(
                f"{source} holds no drafter of a layout that Forerun knows for a {model_type} model"
            )
        if text_config.get("model_type") not in family.model_types:
            raise ValueError(
                f"{source} is for a {text_config.get('model_type')} model, not a {model_type} one"
            )
        self._family = family
        self._first_layer = target.config.num_hidden_layers if family.continues_numbering else 0
        # A head that was exported alone may be numbered as the only layer of its own model.
        if text_config.get("num_hidden_layers") == 1 < self._first_layer:
            self._first_layer = 0

        names = [
            name
            for name in names
            if family.owns(name, self._first_layer) and not name.endswith(family.copies)
        ]
        super().__init__(config, names, target, source)
        last_layer = max((family.layer_number(name) or 0 for name in names), default=-1)
        self._layers_each = len(family.layer_options(target.config, 0)["layer_types"])
        self.num_modules = max((last_layer - self._first_layer) // self._layers_each + 1, 0)
        self.declared: int | None = text_config.get(family.count_key)
        self.options = default_options(self.num_modules)

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        return True

    def disagreement(self) -> str | None:
        """What is wrong, if `config.json` and the tensors differ on the number of modules."""
        if self.declared in (None, self.num_modules):
            return None
        return (
            f"{self.source} has {self._family.count_key}={self.declared} in config.json, but "
            f"tensors for {self.num_modules or 'no'} MTP layer{'s' * (self.num_modules > 1)}"
        )

    def build(self, tensors: Mapping[str, Tensor]) -> MTPDrafter:
        target, family = self.target, self._family
        if fault := self.disagreement():
            raise ValueError(fault)
        if not self.num_modules:
            raise ValueError(f"{self.source} has no MTP layer")
        blocks = [self._make_layers(index) for index in range(self.num_modules)]
        make_norm = partial(target.copy_norm, family.norms_like)
        modules = [
            MTPModule(
                LayerStack.of(block.values()),
                target.config.hidden_size,
                make_norm,
                family.hidden_first,
            )
            for block in blocks
        ]
        drafter = target.place(MTPDrafter(modules, target.vocabulary(), target.max_positions))
        if not family.chains_states:
            drafter.chains_states = False
            drafter.feature_layers = (target.config.num_hidden_layers - 1,)
        slots = []
        for module, block in zip(modules, blocks, strict=True):
            prefixes = list(block)
            for part in ("enorm", "hnorm", "eh_proj", "norm"):
                stem = getattr(family, part).format(first=prefixes[0], last=prefixes[-1])
                slots += getattr(module, part).state_dict(prefix=stem + ".").items()
        layers = {prefix: layer for block in blocks for prefix, layer in block.items()}
        self.load(wanted := dict(slots), layers, tensors)
        # Some families store their norms and projection once, for all modules.
        for name, slot in slots:
            slot.copy_(wanted[name])
        return drafter

    def slots(self, prefix: str, layer: nn.Module) -> dict[str, Tensor]:
        # Either way of storing experts is published.
        is_stacked = any(name.endswith(tuple(_STACKED)) for name in self.names)
        slots: dict[str, Tensor] = {}
        for name, tensor in layer.state_dict().items():
            is_whole = is_stacked or not name.endswith(tuple(_STACKED))
            for stored, part in [(name, tensor)] if is_whole else _by_expert(name, tensor):
                for ours, theirs in self._family.renames.items():
                    stored = stored.replace(ours, theirs)
                slots[prefix + stored] = part
        return slots

    def _make_layers(self, index: int) -> dict[str, Any]:
        """A module's decoder layers, by their stored prefixes."""
        options = self._family.layer_options(self.target.config, index)
        mixers = [kind for kind in options["layer_types"] if kind not in ("mlp", "moe")]
        if mixers not in (["full_attention"], ["sliding_attention"]):
            raise ValueError(
                f"an MTP module of {self.source} has the layers {options['layer_types']}, but "
                "must have one attention layer and no recurrent one"
            )
        first = self._first_layer + index * self._layers_each
        # A layer looks its options up by its number.
        options = {
            name: value[:1] * first + value if type(value) is list else value
            for name, value in options.items()
        }
        return {
            f"{self._family.layers}{number}.": self.target.make_layer(
                LayerSpec(None, options, number)
            )
            for number in range(first, first + self._layers_each)
        }


def _by_expert(name: str, stacked: Tensor) -> Iterator[tuple[str, Tensor]]:
    stem, projection = name.rsplit(".", 1)
    parts = _STACKED[f"experts.{projection}"]
    for expert, joined in enumerate(stacked):
        for part, weight in zip(parts, joined.chunk(len(parts)), strict=True):
            yield f"{stem}.{expert}.{part}.weight", weight
