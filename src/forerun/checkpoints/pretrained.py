"""Loading a target's own tensors through transformers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
)

from forerun.checkpoints.families import family_of
from forerun.checkpoints.quantisation import Block, dequantise, fp8_block
from forerun.checkpoints.tensors import find_file, read_json, read_tensors, tensor_files
from forerun.models.support import check_config

# What a quantised checkpoint has beside its weights, whether or not its config owns up to it.
_SCALES = ("weight_scale", "weight_scale_inv")


def load_pretrained(source: str, dtype: torch.dtype | None, **options: Any) -> PreTrainedModel:
    """The causal language model in a folder or a hub repository, without its MTP layers."""
    block = fp8_block(read_json(source), source)
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    check_config(config, source)
    with _held_load_report() as held:
        if block:
            model, report = _load_fp8(source, config, block, dtype)
        else:
            model, report = _load(source, dtype, **options)
        unused = sorted(name for name in report["unexpected_keys"] if not _is_mtp(name, config))
        if not unused:
            held.clear()
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks the tensors {', '.join(missing[:5])}")
    if scales := [name for name in unused if name.endswith(_SCALES)]:
        raise ValueError(f"{source} is quantised in a way that isn't supported: it has {scales[0]}")
    return model


def _is_mtp(name: str, config: Any) -> bool:
    config = config.get_text_config()
    family = family_of(config.model_type)
    return family is not None and family.owns(name, config.num_hidden_layers)


def _load(source: str, dtype: torch.dtype | None, **options: Any) -> Any:
    """The model, and transformers' report on its tensors."""
    return AutoModelForCausalLM.from_pretrained(
        source,
        dtype=dtype or "auto",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **options,
    )


def _load_fp8(
    source: str, config: Any, block: Block, dtype: torch.dtype | None
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """transformers' own reader can't widen a matrix that ends in a part block, as DeepSeek's do."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{source} is a {config.model_type} model, not a causal language model")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text_config = config.get_text_config()
    dtype = dtype or text_config.dtype or config.dtype or torch.bfloat16
    for each in (config, text_config):
        vars(each).pop("quantization_config", None)
    names = [name for name in tensor_files(source) if not _is_mtp(name, config)]
    model, report = model_class.from_pretrained(
        None,
        config=text_config if isinstance(text_config, model_class.config_class) else config,
        state_dict=dequantise(read_tensors(source, names), block, dtype, source),
        dtype=dtype,
        output_loading_info=True,
    )
    model.name_or_path = source
    if find_file(source, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(source)
    return model, report


@contextmanager
def _held_load_report() -> Iterator[list[logging.LogRecord]]:
    """Holds back transformers' table of unused tensors, and logs it unless it is cleared."""
    logger = logging.getLogger(PreTrainedModel.__module__)
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            held.append(record)
        return not is_report

    logger.addFilter(passes)
    try:
        yield held
    finally:
        logger.removeFilter(passes)
        for record in held:
            logger.handle(record)
