"""What a host supplies to build a stored drafter, and what every format does with it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from forerun.drafters.vocabulary import Vocabulary
from forerun.kernels.verify import DraftVocab


@dataclass(frozen=True)
class LayerSpec:
    """A decoder layer that a drafter needs, in the words of transformers' configs.

    Attributes:
        model_type: Whose decoder layer it is, such as "qwen3". None is the target's own.
        options: That family's config keys; for the target's own, only those that differ.
        index: The layer's number, by which it finds its entry in a list such as `layer_types`.
        causal: False lets a row see the later rows of its pass too.
        window: With a `model_type`, the layer's sliding window.
        attention_input_size: With a `model_type`, asks for EAGLE-3's first layer. It has no input
            norm, and each of its input rows is the residual and then that many values, which
            its attention reads.
        anchored: The window counts back from a request's first row of the pass, for all its rows.
        sinks: Attention has `attention_sink_bias` [heads]: a score that joins each softmax.
        filtered: The call takes `filters=`, a pair of functions. Each is given a sublayer and its
            normalised input, and returns what to add to the residual: attention's, then the MLP's.
        target_cache: The layer has no keys or values: it reads the cache of this layer of the
            target, and stores nothing. Its rows are [B, F, hidden size] at `positions` [B], and
            all F see what their request's one row in the layout does.
    """

    model_type: str | None
    options: Mapping[str, Any]
    index: int
    causal: bool = True
    window: int | None = None
    attention_input_size: int | None = None
    anchored: bool = False
    sinks: bool = False
    filtered: bool = False
    target_cache: int | None = None


class TargetParts:
    """What a drafter borrows from the host.

    Args:
        config: The target's `config.json`, or transformers' config of its text model.
        embedding, head: The target's. The drafter takes the device and dtype of the embedding.
        make_layer: Makes a `DecoderLayer` on that device. Its `state_dict` must have transformers'
            names, unless it has a method `load_weights`, which is given (name, tensor) pairs.
        norm: The target's final norm, which published MTP modules have copies of.
    """

    def __init__(
        self,
        config: Any,
        embedding: Any,
        head: Any,
        make_layer: Callable[[LayerSpec], Any],
        norm: nn.Module | None = None,
    ) -> None:
        if isinstance(config, Mapping):
            config = SimpleNamespace(**config.get("text_config") or config)
        self.config, self.embedding, self.head = config, embedding, head
        self._make_layer, self._norm = make_layer, norm
        self.device: torch.device = embedding.weight.device
        self.dtype: torch.dtype = embedding.weight.dtype
        self.vocab_size: int = head.weight.shape[0]
        self._layers: list[nn.Module] = []

    @property
    def max_positions(self) -> int:
        return self.config.max_position_embeddings

    def make_layer(self, spec: LayerSpec) -> Any:
        self._layers.append(self._make_layer(spec))
        return self._layers[-1]

    def copy_norm(self, name: str) -> nn.Module:
        """A norm like the one that transformers has under that name in the target's decoder."""
        if self._norm is None:
            raise ValueError("published MTP layers need the target's final norm: pass norm=")
        return copy.deepcopy(self._norm)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """A frozen linear layer over an [out, in] weight."""
        return lambda rows: nn.functional.linear(rows, weight, bias)

    def vocabulary(self, token_ids: Tensor | None = None) -> Vocabulary:
        """The target's embedding and head, or the head's rows for some ascending `token_ids`."""
        if token_ids is None:
            return Vocabulary(self.embedding, self.head)
        subset = DraftVocab(token_ids.to(self.device), self.vocab_size)
        is_whole = len(subset.target_ids) == self.vocab_size
        head = self.head if is_whole else self.head_rows(subset.target_ids)
        return Vocabulary(self.embedding, head, subset)

    def head_rows(self, token_ids: Tensor) -> Callable[[Tensor], Tensor]:
        weights = self.head.weight, getattr(self.head, "bias", None)
        return self.linear(*(each.detach()[token_ids] for each in weights if each is not None))

    def place(self, drafter: nn.Module) -> Any:
        """Freezes a drafter, and casts all of it but the host's layers to match the target."""
        theirs = {weight for layer in self._layers for weight in layer.parameters()}
        self._layers = []
        for weight in set(drafter.parameters()) - theirs:
            weight.data = weight.data.to(self.device, self.dtype)
        for buffer in drafter.buffers():
            buffer.data = buffer.data.to(self.device)
        return drafter.eval().requires_grad_(False)


class StoredDrafter(ABC):
    """One checkpoint of one format. Making it reads no tensor.

    Attributes:
        decoding_type: The algorithm that runs it.
        options: The config's options for a user who gives none.
        names: The tensors that `build` reads.
    """

    decoding_type: str
    options: Mapping[str, Any] = {}

    def __init__(
        self, config: Mapping[str, Any], names: Collection[str], target: TargetParts, source: str
    ) -> None:
        self.config, self.names, self.target, self.source = config, names, target, source

    @staticmethod
    @abstractmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        """Whether a checkpoint is this format's to read, or to refuse."""

    @abstractmethod
    def build(self, tensors: Mapping[str, Tensor]) -> Any:
        """The drafter."""

    def slots(self, prefix: str, layer: nn.Module) -> dict[str, Tensor]:
        """Each stored name of a host's layer, with the tensor or the part of one that it fills."""
        return layer.state_dict(prefix=prefix)

    def load_as_named(
        self,
        drafter: nn.Module,
        layers: Collection[Any],
        others: Mapping[str, Tensor],
        tensors: Mapping[str, Tensor],
    ) -> None:
        """`load`, for a drafter whose `state_dict` has the stored names, and some `others`."""
        prefixes = {f"{name}.": part for name, part in drafter.named_modules() if part in layers}
        own = drafter.state_dict().items()
        wanted = {name: slot for name, slot in own if not name.startswith(tuple(prefixes))}
        self.load(wanted | dict(others), prefixes, tensors)

    def load(
        self, wanted: Mapping[str, Tensor], layers: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        """Loads strictly: a missing, extra or misshapen tensor is an error.

        Args:
            wanted: What to fill outside the host's layers, by stored name.
            layers: The host's layers, by their stored prefixes.
        """
        found = {name: tensors[name] for name in self.names if name in tensors}
        for prefix, layer in layers.items():
            if hasattr(layer, "load_weights"):
                own = [name for name in found if name.startswith(prefix) and name not in wanted]
                layer.load_weights([(name.removeprefix(prefix), found.pop(name)) for name in own])
            else:
                wanted = {**wanted, **self.slots(prefix, layer)}
        check_tensors(wanted, found, self.source)
        with torch.no_grad():
            for name, slot in wanted.items():
                slot.copy_(found[name])


def check_tensors(wanted: Mapping[str, Tensor], found: Mapping[str, Tensor], source: str) -> None:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    faults += [f"{name} is unexpected" for name in found if name not in wanted]
    faults += [
        f"{name} has shape {list(found[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise ValueError(f"can't load {source}: {'; '.join(faults[:8])}{more}")
