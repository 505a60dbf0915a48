"""Published MTP layers, built from the target's own layer class and loaded strictly."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.modeling_utils import local_torch_dtype

from forerun.checkpoints.families import MTPFamily, family_of
from forerun.checkpoints.quantisation import dequantise, fp8_block
from forerun.checkpoints.target import Target
from forerun.checkpoints.tensors import (
    load_strictly,
    read_json,
    read_tensors,
    stored_tensors,
    tensor_files,
)
from forerun.drafters import MTPDrafter, MTPModule
from forerun.models.fusion import speed_up
from forerun.models.layers import WrappedLayers, wrap_layer
from forerun.models.support import ATTENTION_LAYERS, FEED_FORWARD_LAYERS
from forerun.models.vocabulary import target_vocabulary

# transformers stacks these over the experts, and joins the gate's and the up projection.
_STACKED = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
}


def load_mtp(source: str, target: Target, family: MTPFamily | None = None) -> MTPDrafter:
    """Loads the MTP layers of a whole checkpoint, or of a folder or repository that has only them.

    Args:
        family: How they are stored. By default, as the target's model type has them.
    """
    return MTPCheckpoint(source, target, family).load()


class MTPCheckpoint:
    """The MTP tensors of a checkpoint, known by their names alone until `load`.

    Attributes:
        num_modules: How many modules have tensors.
        declared: How many `config.json` claims, if it says.
    """

    def __init__(self, source: str, target: Target, family: MTPFamily | None = None) -> None:
        self._source, self._target = source, target
        self._config = read_json(source)
        text_config = self._config.get("text_config") or self._config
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

        self._names = [
            name
            for name in tensor_files(source)
            if family.owns(name, self._first_layer) and not name.endswith(family.copies)
        ]
        last_layer = max((family.layer_number(name) or 0 for name in self._names), default=-1)
        self._layers_each = len(family.layer_options(target.config, 0)["layer_types"])
        self.num_modules = max((last_layer - self._first_layer) // self._layers_each + 1, 0)
        self.declared: int | None = text_config.get(family.count_key)

    def disagreement(self) -> str | None:
        """What is wrong, if `config.json` and the tensors differ on the number of modules."""
        if self.declared in (None, self.num_modules):
            return None
        return (
            f"{self._source} has {self._family.count_key}={self.declared} in config.json, but "
            f"tensors for {self.num_modules or 'no'} MTP layer{'s' * (self.num_modules > 1)}"
        )

    def load(self) -> MTPDrafter:
        source, target = self._source, self._target
        if fault := self.disagreement():
            raise ValueError(fault)
        if not self.num_modules:
            raise ValueError(f"{source} has no MTP layer")
        block = fp8_block(self._config, source)
        found = dequantise(read_tensors(source, self._names), block, target.dtype, source)

        with no_init_weights(), local_torch_dtype(target.dtype), target.device:
            modules = [self._new_module(index) for index in range(self.num_modules)]
        slots = [dict(self._slots(module, i, found)) for i, module in enumerate(modules)]
        load_strictly({name: slot for each in slots for name, slot in each.items()}, found, source)
        # Some families store their norms and projection once, for all modules.
        for earlier in slots[:-1]:
            for name in earlier.keys() & slots[-1].keys():
                earlier[name].copy_(found[name])
        drafter = MTPDrafter(modules, target_vocabulary(target), target.max_positions)
        speed_up(drafter.eval().requires_grad_(False))
        return drafter

    def _numbers(self, index: int) -> range:
        """The numbers of a module's decoder layers."""
        first = self._first_layer + index * self._layers_each
        return range(first, first + self._layers_each)

    def _new_module(self, index: int) -> MTPModule:
        target, family, numbers = self._target, self._family, self._numbers(index)
        options = family.layer_options(target.config, index)
        mixers = [kind for kind in options["layer_types"] if kind not in FEED_FORWARD_LAYERS]
        if len(mixers) != 1 or mixers[0] not in ATTENTION_LAYERS:
            raise ValueError(
                f"an MTP module of {self._source} has the layers {options['layer_types']}, but "
                "must have one attention layer and no recurrent one"
            )
        config = copy.copy(target.config)
        for name, value in options.items():
            # A layer looks its options up by its number.
            setattr(config, name, value[:1] * numbers[0] + value if type(value) is list else value)
        block = WrappedLayers(wrap_layer(target, config, number) for number in numbers)
        make_norm = partial(copy.deepcopy, target.decoder.get_submodule(family.norms_like))
        module = MTPModule(block, config.hidden_size, make_norm, family.hidden_first)
        # As in the target: rounding a router's scores would change the choice of experts.
        precise = tuple(target.model._keep_in_fp32_modules_strict or ())
        for name, tensor in module.state_dict(keep_vars=True).items():
            if any(part in name for part in precise) and tensor.dtype.itemsize < 4:
                tensor.data = tensor.data.float()
        return module

    def _slots(
        self, module: MTPModule, index: int, found: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each stored name of a module, with the tensor or the part of one that it fills."""
        family = self._family
        prefixes = [f"{family.layers}{number}." for number in self._numbers(index)]
        for part in ("enorm", "hnorm", "eh_proj", "norm"):
            stem = getattr(family, part).format(first=prefixes[0], last=prefixes[-1])
            yield from getattr(module, part).state_dict(prefix=stem + ".").items()
        # Either way of storing experts is published.
        is_stacked = any(name.endswith(tuple(_STACKED)) for name in found)
        layers: Any = module.block
        for prefix, layer in zip(prefixes, layers, strict=True):
            for name, tensor in stored_tensors(layer.wrapped).items():
                for ours, theirs in family.renames.items():
                    name = name.replace(ours, theirs)
                if is_stacked or not name.endswith(tuple(_STACKED)):
                    yield prefix + name, tensor
                else:
                    yield from _by_expert(prefix + name, tensor)


def _by_expert(name: str, stacked: Tensor) -> Iterator[tuple[str, Tensor]]:
    stem, projection = name.rsplit(".", 1)
    parts = _STACKED[f"experts.{projection}"]
    for expert, joined in enumerate(stacked):
        for part, weight in zip(parts, joined.chunk(len(parts)), strict=True):
            yield f"{stem}.{expert}.{part}.weight", weight
