"""All that the plug-in takes from vLLM, whose interface for speculators is experimental.

A name is imported when it is first used: vLLM's workers patch some modules before they load others.
"""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from forerun.integrations.names import Names, look_up

TESTED_VERSION = "0.36.0"

_RUNNER = "vllm.v1.worker.gpu"
_CONFIG = f"{_RUNNER}.spec_decode.speculator_config"

NAMES: Names = {
    "register_speculative_method": (_CONFIG, ""),
    "SpeculatorConfig": (
        _CONFIG,
        "speculator_class supported_options uses_target_hidden_states draft_kv_depends_on_lookahead"
        " configure default_model uses_aux_hidden_states num_lookahead_tokens"
        " num_prefill_lookahead_tokens hash_factors",
    ),
    "DraftModelSpeculator": (
        f"{_RUNNER}.spec_decode.speculator",
        "load_draft_model set_attn init_cudagraph_manager capture propose add_request"
        " on_requests_finished",
    ),
    "InputBatch": (
        f"{_RUNNER}.input_batch",
        "req_ids num_reqs idx_mapping idx_mapping_np num_scheduled_tokens num_draft_tokens_per_req"
        " num_computed_tokens_np prefill_len_np is_prefilling_np query_start_loc positions"
        " cu_num_logits cu_num_logits_np expanded_idx_mapping expanded_local_pos"
        " seq_lens_cpu_upper_bound",
    ),
    "resolve_model_state_cls": (f"{_RUNNER}.model_states", ""),
    "DefaultModelState": (
        f"{_RUNNER}.model_states.default",
        "compute_sample_logits custom_sampler",
    ),
    "RejectionSampler": (
        f"{_RUNNER}.spec_decode.rejection_sampler",
        "_verify_in_chunks _get_logprobs_tensors",
    ),
    "AttentionLayerBase": (
        "vllm.model_executor.layers.attention_layer_base",
        "bind_kv_cache get_attn_backend get_kv_cache_config",
    ),
    "AttentionBackend": ("vllm.v1.attention.backend", "get_name get_impl_cls get_builder_cls"),
    "AttentionMetadataBuilder": ("vllm.v1.attention.backend", "_cudagraph_support build"),
    "AttentionCGSupport": ("vllm.v1.attention.backend", "ALWAYS"),
    "AttentionSpec": ("vllm.v1.kv_cache_interface", ""),
    "FullAttentionManager": ("vllm.v1.core.single_type_kv_cache_manager", "layer_config"),
    "VocabParallelEmbedding": ("vllm.model_executor.layers.vocab_parallel_embedding", ""),
    "ParallelLMHead": ("vllm.model_executor.layers.vocab_parallel_embedding", ""),
    "get_tp_group": ("vllm.distributed", ""),
    "init_logger": ("vllm.logger", ""),
}


class UnsupportedVllm(RuntimeError):
    """This version of vLLM lacks something that the plug-in builds on."""


def __getattr__(name: str) -> Any:
    return look_up(name, NAMES, "vLLM", TESTED_VERSION, UnsupportedVllm)


def rejection_sampler_with(verify: Any) -> type:
    """vLLM's rejection sampler, with `verify(logits, batch)` in place of its acceptance rule.

    That is given the logits after all of vLLM's processing, and returns each request's tokens and
    their number.
    """

    def verify_all(
        self: Any,
        logits: Any,
        batch: Any,
        draft_logits: None,
        input_ids: Any,
        positions: Any,
        max_chunk_logits: int,
        logprobs_dims: Any,
    ) -> tuple[Any, Any, Any, None]:
        rows = batch.expanded_idx_mapping
        processed = self.sampler.apply_sampling_params(
            *(logits, rows, batch.idx_mapping, batch.idx_mapping_np, positions, input_ids),
            *(batch.expanded_local_pos, batch.seq_lens_cpu_upper_bound.numpy()),
        )
        tokens, lengths = verify(processed, batch)
        reported = processed if self.sampler.logprobs_mode.startswith("processed") else logits
        offsets = batch.cu_num_logits, batch.cu_num_logits_np
        logprobs = self._get_logprobs_tensors(
            tokens, lengths, reported, *offsets, rows, logprobs_dims
        )
        return tokens, lengths, logprobs, None

    base = __getattr__("RejectionSampler")
    return type("ForerunVerifier", (base,), {"_verify_in_chunks": verify_all})


def block_table_builder() -> type:
    """A builder of attention metadata that is just the batch's block table, [B, blocks]."""
    members = {
        "_cudagraph_support": __getattr__("AttentionCGSupport").ALWAYS,
        "build": lambda self, common_prefix_len, common_attn_metadata, **_: (
            common_attn_metadata.block_table_tensor
        ),
    }
    base = __getattr__("AttentionMetadataBuilder")
    members["__init__"] = lambda self, *args, **keywords: base.__init__(self, *args, **keywords)
    return type("BlockTableBuilder", (base,), members)


def uncompiled_modules() -> AbstractContextManager[Any]:
    """Within the block, transformers' models are made as if vLLM weren't there.

    To run one of them, vLLM changes its class, so that any instance that has this attribute goes to
    vLLM's compiler and skips its hooks.
    """

    def unmark(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            vars(module).pop("do_not_compile", None)

    return nn.modules.module.register_module_module_registration_hook(unmark)
