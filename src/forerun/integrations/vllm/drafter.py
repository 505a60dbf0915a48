"""Loading a config's drafter beside vLLM's target."""

from typing import Any

from torch import Tensor, nn

from forerun.config import DecodingConfig
from forerun.host import WorkerNeeds
from forerun.integrations import loading
from forerun.integrations.vllm import internals
from forerun.workers import SpecWorkerBase


def load_worker(
    config: DecodingConfig, model_config: Any, borrow: loading.Borrow
) -> tuple[SpecWorkerBase, Any]:
    """The worker and its drafter, for the target of vLLM's `ModelConfig`."""
    with internals.uncompiled_modules():
        return loading.load_worker(config, _hosted(model_config), borrow)


def find_needs(config: DecodingConfig, model_config: Any) -> WorkerNeeds:
    with internals.uncompiled_modules():
        return loading.find_needs(config, _hosted(model_config))


def _hosted(model: Any) -> loading.HostedModel:
    return loading.HostedModel(model.model, model.revision, model.hf_config, model.dtype)


def whole_vocabulary(model: nn.Module, model_config: Any) -> tuple[Tensor, Tensor]:
    """The weights of vLLM's embedding and head: those very ones, or all ranks' shards joined."""
    vocab_size, width = model_config.get_vocab_size(), model_config.get_hidden_size()
    embeddings: list[Tensor] = []
    heads: list[Tensor] = []
    for name, table in model.named_modules():
        # Tables of other shapes embed positions, or the inputs of each layer.
        if isinstance(table, internals.VocabParallelEmbedding) and (
            table.org_vocab_size >= vocab_size and table.embedding_dim == width
        ):
            weight = getattr(table, "weight", None)
            if weight is None or (weight.dtype, weight.shape[1:]) != (model_config.dtype, (width,)):
                raise ValueError(f"{name} is quantised, so a drafter can't borrow it: use n-grams")
            (heads if isinstance(table, internals.ParallelLMHead) else embeddings).append(weight)
    if len(embeddings) != 1 or len(heads) > 1:
        raise ValueError(
            f"a drafter borrows one embedding and one head, but {type(model).__name__} has "
            f"{len(embeddings)} and {len(heads)}"
        )
    group = internals.get_tp_group()
    shards = dict.fromkeys([*embeddings, *heads])  # just one, if they are tied
    whole = [group.all_gather(shard.data, 0)[:vocab_size] for shard in shards]
    return whole[0], whole[-1]
