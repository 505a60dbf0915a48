"""Loading a config's drafter beside vLLM's target."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from forerun.checkpoints.drafter import CheckpointLoader
from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.outline import TargetOutline
from forerun.config import DecodingConfig
from forerun.integrations.vllm import internals
from forerun.workers import SpecWorkerBase, get_spec_worker, load_draft_model

Borrow = Callable[[], tuple[Tensor, Tensor]]
"""Gives the whole weights of the target's embedding and head."""


class _Loader:
    """A `DrafterLoader` that asks nothing of the target until a drafter is wanted."""

    def __init__(self, model_config: Any, borrow: Borrow) -> None:
        self._model_config, self._borrow = model_config, borrow

    @cached_property
    def _files(self) -> CheckpointLoader:
        model = self._model_config
        source = Checkpoint(model.model, model.revision)
        return CheckpointLoader(TargetOutline(source, model.hf_config, *self._borrow()))

    def read(self, source: str) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        return self._files.read(source)

    def load(self, source: str | None, decoding_type: str | None = None) -> Any:
        return self._files.load(source, decoding_type)


def load_worker(
    config: DecodingConfig, model_config: Any, borrow: Borrow
) -> tuple[SpecWorkerBase, Any]:
    """The worker and its drafter, for the target of vLLM's `ModelConfig`."""
    with internals.uncompiled_modules():
        drafter = load_draft_model(config, _Loader(model_config, borrow))
    return get_spec_worker(config.resolve_for(drafter)), drafter


def whole_vocabulary(model: nn.Module, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The weights of vLLM's embedding and head: those very ones, or all ranks' shards joined."""
    tables = [
        each for each in model.modules() if isinstance(each, internals.VocabParallelEmbedding)
    ]
    heads = [each.weight for each in tables if isinstance(each, internals.ParallelLMHead)]
    embeddings = [each.weight for each in tables if not isinstance(each, internals.ParallelLMHead)]
    if len(embeddings) != 1 or len(heads) > 1:
        raise ValueError(
            f"a drafter borrows one embedding and one head, but {type(model).__name__} has "
            f"{len(embeddings)} and {len(heads)}"
        )
    group = internals.get_tp_group()
    shards = dict.fromkeys([*embeddings, *heads])  # just one, if they are tied
    whole = [group.all_gather(shard.data, 0)[:vocab_size] for shard in shards]
    return whole[0], whole[-1]
