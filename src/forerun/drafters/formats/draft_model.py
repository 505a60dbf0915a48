"""A whole causal language model, as a drafter for another with the same tokenizer."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from forerun.checkpoints.families import family_of
from forerun.drafters.draft_model import DraftModel, LayeredModel
from forerun.drafters.formats.base import LayerSpec, StoredDrafter
from forerun.drafters.formats.vocabulary import MAX_PADDING

# Nothing lies around their layers but an embedding, an RMS norm and a head.
PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def check_widths(vocab_size: int, target_vocab_size: int, name: str) -> None:
    """All that can be said of two models' tokenizers without them."""
    if abs(vocab_size - target_vocab_size) > MAX_PADDING:
        raise ValueError(
            f"{name} can't draft for the target, as it has another tokenizer: {vocab_size} tokens, "
            f"not about {target_vocab_size}"
        )


class StoredDraftModel(StoredDrafter):
    """`build` puts `PLAIN_FAMILIES` on a host's layers. A host may run any other by itself."""

    decoding_type = "DraftTarget"
    options: Mapping[str, Any] = {"use_dynamic_tree": True}

    @staticmethod
    def recognises(config: Mapping[str, Any], names: Collection[str]) -> bool:
        """A checkpoint that has MTP layers is named for those."""
        config = config.get("text_config") or config
        if "model_type" not in config:
            return False
        family, depth = family_of(config["model_type"]), config.get("num_hidden_layers", 0)
        if family is None:
            return True
        first_layer = depth if family.continues_numbering and depth > 1 else 0
        return not any(family.owns(name, first_layer) for name in names)

    def build(self, tensors: Mapping[str, Tensor]) -> DraftModel:
        config, target, family = self.config, self.target, self.config.get("model_type")
        if family not in PLAIN_FAMILIES:
            raise ValueError(
                f"{self.source} is a {family} model, and a host's layers can make up only "
                f"{', '.join(PLAIN_FAMILIES)} draft models"
            )
        vocab_size, width = config["vocab_size"], config["hidden_size"]
        check_widths(vocab_size, target.vocab_size, self.source)
        layers = [
            target.make_layer(LayerSpec(family, config, index, window=_window(config, index)))
            for index in range(config["num_hidden_layers"])
        ]
        embedding, head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size, bias=False)
        norm = nn.RMSNorm(width, config["rms_norm_eps"])
        model = target.place(LayeredModel(embedding, layers, norm, head))
        if _HEAD not in self.names and config.get("tie_word_embeddings"):
            head.weight, self.names = embedding.weight, [*self.names, _HEAD]
            tensors = {**tensors, _HEAD: tensors[_EMBEDDING]}
        self.load_as_named(model, layers, {}, tensors)
        return DraftModel(
            model,
            num_caches=len(layers),
            max_positions=config["max_position_embeddings"],
            vocab_size=vocab_size,
            target_vocab_size=target.vocab_size,
            device=target.device,
        )


def _window(config: Mapping[str, Any], index: int) -> int | None:
    slides = config.get("use_sliding_window", True) and index >= config.get("max_window_layers", 0)
    if kinds := config.get("layer_types"):
        slides = kinds[index] == "sliding_attention"
    return config.get("sliding_window") if slides else None
