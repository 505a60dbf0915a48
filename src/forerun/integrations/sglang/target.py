"""Running SGLang's model for a step, and taking from it what a drafter needs."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from forerun.host import FeatureLayer, SpecMetadata
from forerun.integrations.sglang import internals
from forerun.integrations.sglang.cache import StepAttention
from forerun.kernels.attention import AttentionKind
from forerun.models.attention import CacheKey

_PLAIN_LAYER = {
    "attn_type": internals.AttentionType.DECODER,
    "is_cross_attention": False,
    "use_irope": False,
    "pos_encoding_mode": "NONE",
    "logit_capping_method": "tanh",
    "xai_temperature_len": -1,
    "window_anchor_at_start": False,
}


class _Backend(internals.AttentionBackend):
    """Takes the place of SGLang's attention back end for one pass over drafts.

    Not all of SGLang's take a tree's mask, and few take a different number of rows per request.
    """

    def __init__(self, runner: Any, attention: StepAttention) -> None:
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self._attention = attention

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """The step's attention has its plan already."""

    def forward(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if others:
            raise ValueError(f"Forerun's plug-in doesn't support attention that takes {[*others]}")
        cache = CacheKey(False, layer.layer_id)
        if save_kv_cache and keys is not None:
            self._attention.store(cache, keys, values)
        # SGLang's windows don't count a row's own cell.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        kind = AttentionKind(layer.scaling, window, layer.logit_cap or None, sinks=sinks)
        queries = queries.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        return self._attention.read(cache, queries, kind).flatten(1)


class SglangTarget:
    """The model of SGLang's `TpModelWorker`."""

    def __init__(self, worker: Any) -> None:
        self._worker, self.runner, self._model = (
            worker,
            worker.model_runner,
            worker.model_runner.model,
        )
        self._name = type(self._model).__name__
        self._feature_layers: tuple[FeatureLayer, ...] = ()
        self._captured: list[int] = []
        if self.runner.use_mla_backend:
            raise self._refusal("it has MLA")
        modules = self._model.modules()
        kind = internals.RadixAttention
        self._layers = [module for module in modules if isinstance(module, kind)]
        for layer in self._layers:
            for name, plain in _PLAIN_LAYER.items():
                if (value := getattr(layer, name)) != plain:
                    raise self._refusal(f"its attention has {name}={value}")

    def whole_vocabulary(self) -> tuple[Tensor, Tensor]:
        """The weights of the embedding and the head: those very ones, or all ranks' joined."""
        if not hasattr(self._model, "get_embed_and_head"):
            raise self._refusal("it lends a drafter no embedding and head")
        if getattr(self._model.lm_head, "use_intel_amx_backend", False):
            raise self._refusal("its head is packed for AMX, so a drafter can't borrow it")
        group, size = internals.get_parallel().tp_group, self.runner.model_config.vocab_size
        shards = dict.fromkeys(self._model.get_embed_and_head())  # just one, if they are tied
        whole = [group.all_gather(shard.data, 0)[:size] for shard in shards]
        return whole[0], whole[-1]

    def capture(self, feature_layers: tuple[FeatureLayer, ...]) -> None:
        """Has every later pass keep these states."""
        self._feature_layers = feature_layers
        self._captured = sorted({layer for layer in feature_layers if layer != "final"})
        if self._captured:
            if not hasattr(self._model, "set_eagle3_layers_to_capture"):
                raise self._refusal("it gives a drafter no inner layer's states")
            self._model.set_eagle3_layers_to_capture(self._captured)
            self._model.logits_processor.keep_last_hidden_states = True

    def pools(self) -> tuple[dict[int, tuple[Tensor, Tensor]], int]:
        """Each layer's keys and values, and how many cells they have."""
        pool = self.runner.token_to_kv_pool
        if type(pool) is not internals.MHATokenToKVPool:
            raise self._refusal(f"its cache is a {type(pool).__name__}")
        if pool.kv_cache_layout != "nhd":
            raise self._refusal(f"its cache's layout is {pool.kv_cache_layout}")
        pools = {layer.layer_id: pool.get_kv_buffer(layer.layer_id) for layer in self._layers}
        return pools, pool.size + pool.page_size

    def run(self, batch: Any) -> Any:
        """SGLang's own pass, short of sampling. Returns its `GenerationBatchResult`."""
        return self._worker.forward_batch_generation(
            batch, is_verify=True, capture_hidden_mode=internals.CaptureHiddenMode.FULL
        )

    def verify(self, step: SpecMetadata, attention: StepAttention, reqs: list, rows: Tensor) -> Any:
        """Likewise, over a decode step's rows. `rows` [B] are the requests' in SGLang's table."""
        runner = self.runner
        batch = internals.ScheduleBatch(
            reqs=reqs,
            forward_mode=internals.ForwardMode.TARGET_VERIFY,
            input_ids=step.input_ids,
            req_pool_indices=rows,
            seq_lens=step.layout.starts,
            seq_lens_cpu=torch.tensor([work.start for work in step.work]),
            # Cell 0 is SGLang's for padding.
            out_cache_loc=attention.target_plan.slot_mapping.clamp(min=0),
            spec_algorithm=runner.spec_algorithm,
            spec_info=SimpleNamespace(
                positions=step.position_ids, draft_token_num=step.layout.max_seqlen_q
            ),
        )
        own, runner.attn_backend = runner.attn_backend, _Backend(runner, attention)
        try:
            return self.run(batch)
        finally:
            runner.attn_backend = own

    def features(self, output: Any) -> Tensor:
        """[T, features], out of a pass's `LogitsProcessorOutput`."""
        states: dict[FeatureLayer, Tensor] = {"final": output.hidden_states}
        if self._captured:
            captured = output.hidden_states.split(self.runner.model_config.hidden_size, 1)
            if output.last_hidden_states is None or len(captured) != len(self._captured):
                raise self._refusal(f"it doesn't give the states after layers {self._captured}")
            states = dict(zip(self._captured, captured, strict=True))
            states["final"] = output.last_hidden_states
        output.hidden_states = output.last_hidden_states = None
        return torch.cat([states[layer] for layer in self._feature_layers], 1)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"Forerun's plug-in doesn't support this {self._name}: {reason}")
