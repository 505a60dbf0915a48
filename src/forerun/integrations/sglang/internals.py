"""All that the plug-in imports from SGLang, and the three places where it hooks into it.

A name is imported when it is first used, so a server that doesn't ask for Forerun pays nothing.
"""

from collections.abc import Callable
from typing import Any

from forerun.integrations.names import Names, look_up

TESTED_VERSION = "1.0.1"

_SRT = "sglang.srt"
NAMES: Names = {
    "SpeculativeAlgorithm": (f"{_SRT}.speculative.spec_info", "register"),
    "BaseSpecWorker": (
        f"{_SRT}.speculative.base_spec_worker",
        "alloc_memory_pool init_cuda_graphs clear_cache_pool draft_worker",
    ),
    "Scheduler": (f"{_SRT}.managers.scheduler", "validate_dllm_request"),
    "SchedulerBatchResultProcessor": (
        f"{_SRT}.managers.scheduler_components.batch_result_processor",
        "_prepare_kv_cache_release",
    ),
    "ScheduleBatch": (
        f"{_SRT}.managers.schedule_batch",
        "forward_mode input_ids req_pool_indices seq_lens seq_lens_cpu out_cache_loc spec_info"
        " prefix_lens extend_lens sampling_info return_logprob",
    ),
    "Req": (f"{_SRT}.managers.req", "request_finish owned_kv_len"),
    "FINISH_ABORT": (f"{_SRT}.managers.req_types", ""),
    "GenerationBatchResult": (
        f"{_SRT}.managers.utils",
        "next_token_ids accept_lens new_seq_lens speculative_num_draft_tokens",
    ),
    "ForwardMode": (f"{_SRT}.model_executor.forward_mode", "TARGET_VERIFY"),
    "CaptureHiddenMode": (f"{_SRT}.model_executor.forward_mode", "FULL"),
    "AttentionBackend": (
        f"{_SRT}.layers.attention.base_attn_backend",
        "init_forward_metadata forward",
    ),
    "RadixAttention": (f"{_SRT}.layers.radix_attention", ""),
    "AttentionType": (f"{_SRT}.layers.radix_attention", "DECODER"),
    "MHATokenToKVPool": (f"{_SRT}.mem_cache.memory_pool", "get_kv_buffer"),
    "CacheInitParams": (f"{_SRT}.mem_cache.cache_init_params", "is_eagle"),
    "DefaultPoolConfigurator": (f"{_SRT}.model_executor.pool_configurator", ""),
    "VerifyStep": (f"{_SRT}.sampling.sampling_pipeline", "adjust commit"),
    "VerifyRows": (f"{_SRT}.sampling.verify_rows", "draft_tokens next_child next_sibling"),
    "HostVerifyTree": (f"{_SRT}.sampling.host_verify_tree", "from_host"),
    "TreeAccept": (f"{_SRT}.sampling.verify_accept", "tokens accept_lens accept_index"),
    "HookRegistry": (f"{_SRT}.plugins.hook_registry", "register apply_hooks"),
    "model_config_of": (f"{_SRT}.arg_groups.model_override_base", ""),
    "get_parallel": (f"{_SRT}.runtime_context", ""),
    "get_schedule": (f"{_SRT}.runtime_context", ""),
}


class UnsupportedSglang(RuntimeError):
    """This version of SGLang lacks something that the plug-in builds on."""


def __getattr__(name: str) -> Any:
    return look_up(name, NAMES, "SGLang", TESTED_VERSION, UnsupportedSglang)


def charge_memory(per_cell: int, fixed: int) -> None:
    """Adds these bytes to what SGLang sizes its KV pool by."""

    def charge(configurator: Any, *_: Any) -> None:
        configurator._cell_size += per_cell
        configurator._fixed_overhead_bytes += fixed

    _after("DefaultPoolConfigurator", "__init__", charge)


def match_one_token_further() -> None:
    """Keys each cell of the radix cache by its token and the next, as for SGLang's own EAGLE."""
    _after("CacheInitParams", "__init__", lambda params: setattr(params, "is_eagle", True))


def screen_requests(refusal: Callable[[Any], str | None]) -> None:
    """Answers a new request with its `refusal`, if it has one, and status 400.

    An algorithm has no say in admission. Diffusion models do, and they never run beside us.
    """
    _after("Scheduler", "validate_dllm_request", lambda scheduler, req: refusal(req))


def _after(name: str, method: str, hook: Callable[..., Any]) -> None:
    """`hook` gets a call's positional arguments. What it returns, unless None, is the result."""
    hooks = __getattr__("HookRegistry")
    hooks.register(f"{NAMES[name][0]}.{name}.{method}", lambda _, *args, **__: hook(*args))
    hooks.apply_hooks()
