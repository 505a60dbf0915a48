"""Loading a target's own tensors, and its tokenizer, through transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)

from forerun.checkpoints.families import family_of
from forerun.checkpoints.files import Checkpoint, Location, read_json
from forerun.checkpoints.quantisation import dequantise, fp8_block
from forerun.checkpoints.tensors import INDEX, WEIGHTS, StoredTensors, model_files
from forerun.models.support import check_config

GENERATION_CONFIG = "generation_config.json"
# What a quantised checkpoint has beside its weights, whether or not its config owns up to it.
_SCALES = ("weight_scale", "weight_scale_inv")


def load_pretrained(
    source: Checkpoint, dtype: torch.dtype | None, **options: Any
) -> PreTrainedModel:
    """The causal language model of a checkpoint, without its MTP layers."""
    block = fp8_block(read_json(source), source)
    config = AutoConfig.from_pretrained(**source.pretrained_arguments)
    check_config(config, source)
    files = model_files(source)
    own = {name: file for name, file in files.items() if not _is_mtp(name, config)}
    options |= {"output_loading_info": True}
    # transformers can't widen a matrix that ends in a part block, as DeepSeek's do. It would also
    # fetch the MTP layers only to report them as unused, and it knows just the usual file names.
    if block or own != files or not _has_usual_files(source):
        dtype = dtype or config.get_text_config().dtype or config.dtype
        tensors: Mapping[str, Tensor] = StoredTensors(source, own)
        if block:
            dtype = dtype or torch.bfloat16
            tensors = dequantise(tensors, block, dtype, source)
        model, report = _from_tensors(source, config, tensors, dtype=dtype or "auto", **options)
    else:
        source.find_file(GENERATION_CONFIG)
        is_here = source.has_on_disk(*files.values()) and not source.find_file(
            "adapter_config.json"
        )
        options |= source.pretrained_arguments | {"local_files_only": is_here}
        model, report = AutoModelForCausalLM.from_pretrained(  # type: ignore[misc]
            options.pop("pretrained_model_name_or_path"),
            dtype=dtype or "auto",
            use_safetensors=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks the tensors {', '.join(missing[:5])}")
    if scales := sorted(name for name in report["unexpected_keys"] if name.endswith(_SCALES)):
        raise ValueError(f"{source} is quantised in a way that isn't supported: it has {scales[0]}")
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


def _has_usual_files(source: Checkpoint) -> bool:
    if source.find_file(WEIGHTS):
        return True
    return source.find_file(INDEX) is not None and "metadata" in read_json(source, INDEX)


def _is_mtp(name: str, config: Any) -> bool:
    config = config.get_text_config()
    family = family_of(config.model_type)
    return family is not None and family.owns(name, config.num_hidden_layers)


def _from_tensors(
    source: Checkpoint, config: Any, tensors: Mapping[str, Tensor], **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The model, and transformers' report on its tensors."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{source} is a {config.model_type} model, not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text_config = config.get_text_config()
    for each in (config, text_config):
        vars(each).pop("quantization_config", None)
    model, report = model_class.from_pretrained(
        None,
        config=text_config if isinstance(text_config, model_class.config_class) else config,
        state_dict=dict(tensors),
        **options,
    )
    model.name_or_path = str(source)
    if path := source.find_file(GENERATION_CONFIG):
        model.generation_config = GenerationConfig.from_pretrained(path.parent)
    return model, report
