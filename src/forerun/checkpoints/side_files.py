"""The files beside a drafter's config and tensors that change its drafts."""

from collections.abc import Collection
from typing import Any

from forerun.checkpoints.files import Checkpoint, read_json
from forerun.drafters.formats.assistant import StoredAssistant
from forerun.drafters.formats.dspark import MASK_EMBEDDING, StoredDSpark

GENERATION_CONFIG = "generation_config.json"


def drafter_config(files: Checkpoint, names: Collection[str]) -> dict[str, Any]:
    """`config.json`, with what those files add. One that can't be read is refused."""
    config, pickle = read_json(files), f"{MASK_EMBEDDING}.pt"
    if StoredAssistant.recognises(config, names) and files.find_file(GENERATION_CONFIG):
        config["suppress_tokens"] = read_json(files, GENERATION_CONFIG).get("suppress_tokens")
    may_lack_mask = StoredDSpark.recognises(config, names) and MASK_EMBEDDING not in names
    if may_lack_mask and files.find_file(pickle):
        raise ValueError(
            f"{files} needs its {pickle}, and weights are read only from safetensors: if you "
            f"trust that file, add its vector to model.safetensors as `{MASK_EMBEDDING}`"
        )
    return config
