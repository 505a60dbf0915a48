"""Drafters that we can't run, told from whole language models so as to be refused by name."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from forerun.drafters.formats.draft_model import StoredDraftModel

_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def refuse(source: str, architecture: str) -> NoReturn:
    raise ValueError(f"{source} has the architecture {architecture}, which isn't supported")


def refuse_if_unknown(config: Mapping[str, Any], names: Collection[str], source: str) -> None:
    """For a checkpoint that can only be a draft model or MTP layers, if it is anything we know."""
    if kind := config.get("speculators_model_type"):
        refuse(source, kind)
    has_type = "model_type" in (config.get("text_config") or config)
    if has_type and not StoredDraftModel.recognises(config, names):
        return  # it has MTP layers, whose exports go by many names
    for name in config.get("architectures") or []:
        if name.startswith("Eagle") or not name.endswith(_LANGUAGE_MODELS):
            refuse(source, name)
    # These two keep the name of their target's architecture.
    if "fc.weight" in names:
        refuse(source, "EAGLE-1")
    if "medusa_num_heads" in config:
        refuse(source, "Medusa")
