"""What SGLang must know before it loads the model, and what the plug-in refuses."""

import os
from importlib import import_module
from operator import attrgetter
from typing import Any

from forerun.config import DecodingConfig, Gemma4AssistantDecodingConfig, load_decoding_config
from forerun.integrations.loading import HostedModel, find_needs
from forerun.integrations.sglang import internals

# As for SGLang's own algorithms. Every slot has a row of the context's length in our table.
_MAX_RUNNING_REQUESTS = 48

# SGLang's settings, each with the one value that the plug-in is known to be right under.
_REQUIRED: dict[str, Any] = {
    **dict.fromkeys(["pp_size", "dp_size", "attn_cp_size", "dcp_size"], 1),
    "disaggregation_mode": "null",
    "kv_cache_dtype": "auto",
}
_UNSUPPORTED = """
    enable_mixed_chunk enable_two_batch_overlap enable_layernorm_sp enable_torch_compile
    enable_lora lora_paths enable_memory_saver enable_deterministic_inference enable_watermark
    enable_return_hidden_states return_hidden_states_mode aux_hidden_state_capture
    enable_return_routed_experts enable_mis enable_streaming_session dllm_algorithm is_embedding
    enable_hierarchical_cache enable_lmcache enable_flexkv enable_unified_cache_external_linker
    enable_unified_memory enable_page_major_kv_layout enable_kv_cache_sharding radix_cache_backend
    enable_multi_layer_eagle speculative_draft_model_path speculative_adaptive speculative_token_map
    speculative_use_rejection_sampling speculative_draft_attention_backend
    speculative_draft_kv_cache_dtype speculative_draft_window_size
"""
_UNSUPPORTED_MODELS = "quantization is_multimodal is_encoder_decoder is_hybrid_swa"


def decoding_config() -> DecodingConfig:
    """SGLang has no flag for a plug-in's options, so they come from the environment."""
    if not (path := os.environ.get("FORERUN_CONFIG")):
        raise ValueError("--speculative-algorithm FORERUN needs FORERUN_CONFIG to name a config")
    for module in os.environ.get("FORERUN_IMPORTS", "").replace(",", " ").split():
        import_module(module)
    return load_decoding_config(path)


def hosted(model_config: Any) -> HostedModel:
    return HostedModel(*attrgetter("model_path", "revision", "hf_config", "dtype")(model_config))


def configure(args: Any) -> None:
    """Checks SGLang's arguments, and fills in those by which it reserves cells for a step."""
    for name in internals.NAMES:
        getattr(internals, name)
    config, model = decoding_config(), internals.model_config_of(args)
    _check_settings(args, model)
    if isinstance(config, Gemma4AssistantDecodingConfig):
        raise ValueError("Forerun's plug-in doesn't support Gemma 4's assistant")
    needs = find_needs(config, hosted(model))
    if needs.prefix_lookahead not in (0, 1) and not args.disable_radix_cache:
        raise ValueError(
            f"this worker's needs() have prefix_lookahead={needs.prefix_lookahead}, and SGLang's "
            "radix cache can honour only 0 or 1: pass --disable-radix-cache"
        )
    rows = 1 + needs.max_drafts
    sizes = {
        "speculative_num_draft_tokens": rows,
        # SGLang reserves twice the larger of the two for a step.
        "speculative_num_steps": max(needs.max_depth, -(-(rows + needs.lookahead_cells) // 2)),
        "speculative_eagle_topk": 1,
    }
    for name, size in sizes.items():
        if getattr(args, name) not in (None, size):
            raise ValueError(f"Forerun's config sets the drafts' shape: leave {_flag(name)} out")
        setattr(args, name, size)
    args.max_running_requests = args.max_running_requests or _MAX_RUNNING_REQUESTS


def refusal_of(req: Any) -> str | None:
    """Why a request can't be served, if SGLang would otherwise get it wrong."""
    # SGLang ignores the first whenever it speculates. The second is untested.
    for name, unset in {"token_indices_to_pool": None, "bidir_prefix_len": -1}.items():
        if getattr(req, name) != unset:
            return f"Forerun's plug-in doesn't support {name}"
    return None


def _check_settings(args: Any, model: Any) -> None:
    thresholds = ["speculative_accept_threshold_single", "speculative_accept_threshold_acc"]
    for name, value in (_REQUIRED | dict.fromkeys(thresholds, 1.0)).items():
        if getattr(args, name) != value:
            raise ValueError(f"Forerun's plug-in doesn't support {_flag(name)} other than {value}")
    for name in _UNSUPPORTED.split():
        if getattr(args, name):
            raise ValueError(f"Forerun's plug-in doesn't support {_flag(name)}")
    for name in _UNSUPPORTED_MODELS.split():
        if value := getattr(model, name):
            raise ValueError(f"Forerun's plug-in doesn't support a model with {name}={value}")
    graphs = args.cuda_graph_config
    is_on = {
        "disable_overlap_schedule": not args.disable_overlap_schedule,
        "disable_prefill_cuda_graph": graphs.prefill.backend != "disabled",
        "disable_decode_cuda_graph": graphs.decode.backend != "disabled",
    }
    if flags := " ".join(_flag(name) for name in is_on if is_on[name]):
        raise ValueError(f"Forerun's plug-in runs one eager step at a time: pass {flags}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
