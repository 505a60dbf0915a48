"""Loading a target's own tensors, and its tokenizer, through transformers."""

from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)

from forerun.checkpoints.families import family_of
from forerun.checkpoints.files import Checkpoint, Location, read_json
from forerun.checkpoints.quantisation import (
    cast_unquantised,
    dequantise,
    exempting,
    fp8_block,
    options_for,
    stored_options,
    widen_joined_heads,
)
from forerun.checkpoints.tensors import INDEX, WEIGHTS, StoredTensors, model_files
from forerun.models.support import check_config

GENERATION_CONFIG = "generation_config.json"
# What a quantised checkpoint has beside its weights, whether or not its config owns up to it.
_SCALES = ("weight_scale", "weight_scale_inv")
_CPU = torch.device("cpu")


def load_pretrained(
    source: Checkpoint, dtype: torch.dtype | None, device: torch.device = _CPU, **options: Any
) -> PreTrainedModel:
    """The causal language model of a checkpoint, without its MTP layers.

    Args:
        device: Where it will run. Only a model that stays quantised is loaded there.
    """
    quantisation = options_for(device, stored_options(read_json(source)), source)
    block = fp8_block(quantisation, source)
    # transformers can't widen a matrix that ends in a part block, as DeepSeek's do.
    widens = block is not None and quantisation.get("dequantize")
    config = AutoConfig.from_pretrained(**source.pretrained_arguments)
    check_config(config, source)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    if quantisation and not widens:
        config.quantization_config = quantisation
        options |= {"device_map": {"": device}}
    model_class, model_config = choose_class(config, source)
    files = model_files(source)
    own = {name: file for name, file in files.items() if not _is_mtp(name, config)}
    options |= {"config": model_config, "output_loading_info": True}
    joins_heads = block is not None and config.model_type == "mimo_v2_flash"
    # transformers would fetch the MTP layers only to report them as unused, and it knows just the
    # usual file names. But torchao's tensors can't be read without their files' headers.
    is_torchao = quantisation.get("quant_method") == "torchao"
    if not is_torchao and (widens or joins_heads or own != files or not _has_usual_files(source)):
        dtype = dtype or config.get_text_config().dtype or config.dtype
        tensors = dict(StoredTensors(source, own))
        if block:
            dtype = dtype or torch.bfloat16
            if joins_heads:
                joined = widen_joined_heads(tensors, block, config.head_dim, dtype, source)
                if not widens:
                    config.quantization_config = exempting(quantisation, joined)
            if widens:
                tensors = dequantise(tensors, block, dtype, source)
        model, report = model_class.from_pretrained(
            None, state_dict=tensors, dtype=dtype or "auto", **options
        )
        model.name_or_path = str(source)
        if path := source.find_file(GENERATION_CONFIG):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    else:
        source.find_file(GENERATION_CONFIG)
        is_here = source.has_on_disk(*files.values()) and not source.find_file(
            "adapter_config.json"
        )
        options |= source.pretrained_arguments | {"local_files_only": is_here}
        model, report = model_class.from_pretrained(
            options.pop("pretrained_model_name_or_path"),
            dtype=dtype or "auto",
            use_safetensors=True,
            **options,
        )
    if missing := _drop_unfilled_towers(model, sorted(report["missing_keys"])):
        raise ValueError(f"{source} lacks the tensors {', '.join(missing[:5])}")
    if scales := sorted(name for name in report["unexpected_keys"] if name.endswith(_SCALES)):
        raise ValueError(f"{source} is quantised in a way that isn't supported: it has {scales[0]}")
    if dtype and quantisation.get("quant_method") == "bitsandbytes":
        cast_unquantised(model, dtype)
    return model


def load_tokenizer(source: Location) -> Any:
    """The model's tokenizer, or None for a folder that holds only weights."""
    checkpoint = Checkpoint.of(source)
    if checkpoint.is_local and not any(checkpoint.folder.glob("tokenizer*")):
        return None
    # transformers fetches the template last. Given the hub, it lists the files anew each time.
    is_here = (
        checkpoint.has_on_disk("tokenizer.json", "tokenizer_config.json")
        and not checkpoint.has_on_disk("additional_chat_templates")
        and (
            checkpoint.has_on_disk("chat_template.jinja")
            or "chat_template" in read_json(checkpoint, "tokenizer_config.json")
        )
    )
    return AutoTokenizer.from_pretrained(
        **checkpoint.pretrained_arguments, local_files_only=is_here
    )


def _drop_unfilled_towers(model: Any, missing: list[str]) -> list[str]:
    """Removes the parts for other media that lack tensors, and returns what is still `missing`.

    Kimi K2.5's config doesn't exempt its vision tower from quantisation, so its scales are sought.
    """
    decoder, parts = model.get_decoder(), dict(model.base_model.named_children())
    if decoder in parts.values():
        for name, part in parts.items():
            prefix = f"{model.base_model_prefix}.{name}."
            if part is not decoder and any(key.startswith(prefix) for key in missing):
                setattr(model.base_model, name, None)
                missing = [key for key in missing if not key.startswith(prefix)]
    return missing


def _has_usual_files(source: Checkpoint) -> bool:
    if source.find_file(WEIGHTS):
        return True
    return source.find_file(INDEX) is not None and "metadata" in read_json(source, INDEX)


def _is_mtp(name: str, config: Any) -> bool:
    config = config.get_text_config()
    family = family_of(config.model_type)
    return family is not None and family.owns(name, config.num_hidden_layers)


def choose_class(config: Any, source: Checkpoint) -> tuple[Any, Any]:
    """The class to load, and its config: a multimodal model's text model, if that loads alone."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    # A quantisation lists its modules by their names in the whole model.
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        not is_causal or hasattr(config, "quantization_config")
    ):
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config
    if not is_causal:
        raise ValueError(f"{source} is a {config.model_type} model, not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text_config = config.get_text_config()
    return model_class, text_config if isinstance(text_config, model_class.config_class) else config
