"""What vLLM must know before it loads the model, and what the plug-in refuses."""

from dataclasses import replace
from functools import reduce
from importlib import import_module
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from forerun.config import DecodingConfig, Gemma4AssistantDecodingConfig, load_decoding_config
from forerun.config.files import options_of
from forerun.host import WorkerNeeds
from forerun.integrations.vllm import internals
from forerun.integrations.vllm.drafter import find_needs

# vLLM's settings, each with the one value that the plug-in is known to be right under.
_REQUIRED: dict[str, Any] = {
    "parallel_config.pipeline_parallel_size": 1,
    "parallel_config.data_parallel_size": 1,
    "parallel_config.decode_context_parallel_size": 1,
    "parallel_config.prefill_context_parallel_size": 1,
    "parallel_config.use_ubatching": False,
    "parallel_config.enable_eplb": False,
    "model_config.runner_type": "generate",
    "model_config.use_mla": False,
    "model_config.is_hybrid": False,
    "model_config.enable_sleep_mode": False,
    "kv_transfer_config": None,
    "speculative_config.draft_sample_method": "greedy",
    "speculative_config.enable_adaptive_verification": False,
    "speculative_config.prefill_skip_draft_verification": False,
    "speculative_config.use_local_argmax_reduction": False,
    "speculative_config.draft_lm_head_quantization": None,
    "speculative_config.quantization": None,
    "speculative_config.kv_cache_dtype": None,
    "speculative_config.attention_backend": None,
    "speculative_config.draft_tensor_parallel_size": None,
    "speculative_config.revision": None,
}
_REQUIRED_BY_OUR_VERIFIER: dict[str, Any] = {
    "speculative_config.rejection_sample_method": "standard",
    "model_config.return_sampling_mask": False,
    "model_config.enable_trace_replay": False,
    "model_config.use_fp64_gumbel": False,
}


class Options(BaseModel):
    """vLLM's `speculator_options`.

    Attributes:
        config: A config's options, or a file of them.
        imports: Modules that register workers.
        verifier: Whose rule accepts drafts, and whose noise draws tokens.
        needs: The worker's. The plug-in fills it in, for vLLM's other processes.
    """

    model_config = ConfigDict(extra="forbid")

    config: dict[str, Any]
    imports: tuple[str, ...] = ()
    verifier: Literal["vllm", "forerun"] = "vllm"
    needs: WorkerNeeds | None = None

    @field_validator("config", mode="before")
    @classmethod
    def _read(cls, source: Any) -> Any:
        return options_of(source) if isinstance(source, str) else source

    def decoding_config(self) -> DecodingConfig:
        for module in self.imports:
            import_module(module)
        return load_decoding_config(self.config)


class ForerunSpeculatorConfig(internals.SpeculatorConfig):
    speculator_class = "forerun.integrations.vllm.speculator.ForerunSpeculator"
    supported_options = frozenset({"speculator_options"})
    uses_target_hidden_states = True
    draft_kv_depends_on_lookahead = True

    @classmethod
    def configure(cls, spec: Any) -> None:
        super().configure(spec)
        if spec.model is not None:
            raise ValueError("name the drafter as speculative_model in Forerun's config, not model")
        options = Options.model_validate(spec.speculator_options or {})
        config = options.decoding_config()
        _check_config(config, options.verifier)
        needs = options.needs or find_needs(config, spec.target_model_config)
        if needs.branches and getattr(config, "tree_width", None) != 1:
            raise ValueError(
                "vLLM has no tree attention: turn use_dynamic_tree off, or set "
                "dynamic_tree_max_topK to 1"
            )
        # A tree of width one is a chain, though n-gram candidates compete for its places.
        options.needs = needs = replace(needs, branches=False)
        if spec.num_speculative_tokens not in (None, needs.max_drafts):
            raise ValueError(
                f"num_speculative_tokens is {spec.num_speculative_tokens}, but Forerun's config "
                f"drafts {needs.max_drafts}: leave it out, and set max_draft_len there"
            )
        spec.num_speculative_tokens = needs.max_drafts
        if ranges := _draft_len_ranges(config, needs.max_drafts):
            if spec.num_speculative_tokens_per_batch_size not in (None, ranges):
                raise ValueError(
                    "num_speculative_tokens_per_batch_size conflicts with the config's schedule"
                )
            spec.num_speculative_tokens_per_batch_size = ranges
        spec.speculator_options = options.model_dump()
        spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids = aux_layers(needs)

    @property
    def needs(self) -> WorkerNeeds:
        return WorkerNeeds(**self.spec_config.speculator_options["needs"])

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(aux_layers(self.needs))

    @property
    def num_lookahead_tokens(self) -> int:
        return self.needs.lookahead_cells

    @property
    def num_prefill_lookahead_tokens(self) -> int:
        return self.needs.prefix_lookahead or 0

    def hash_factors(self) -> list[Any]:
        return [aux_layers(self.needs)]


def aux_layers(needs: WorkerNeeds) -> tuple[int, ...]:
    """vLLM numbers a state by the layer that reads it, and returns the states in that order."""
    return tuple(sorted({layer + 1 for layer in needs.feature_layers if layer != "final"}))


def check_engine(vllm_config: Any, options: Options) -> None:
    """Refuses those of vLLM's settings that the plug-in can't honour."""
    required = _REQUIRED | (_REQUIRED_BY_OUR_VERIFIER if options.verifier == "forerun" else {})
    for path, value in required.items():
        if reduce(getattr, path.split("."), vllm_config) != value:
            raise ValueError(f"Forerun's plug-in doesn't support {path} other than {value!r}")
    if vllm_config.parallel_config.enable_batch_sharded_sampling:
        raise ValueError("Forerun's plug-in doesn't support enable_batch_sharded_sampling")
    assert options.needs is not None
    if options.needs.prefix_lookahead is None and vllm_config.cache_config.enable_prefix_caching:
        raise ValueError(
            "this worker's needs() have no prefix_lookahead, so it must see every token: give it "
            "one, or pass --no-enable-prefix-caching"
        )


def _check_config(config: DecodingConfig, verifier: str) -> None:
    if isinstance(config, Gemma4AssistantDecodingConfig):
        raise ValueError("Gemma 4's assistant reads the target's KV cache, which vLLM keeps closed")
    if config.use_relaxed_acceptance_for_thinking:
        raise ValueError("use_relaxed_acceptance_for_thinking isn't supported inside vLLM")
    if config.is_adaptive and "adaptive_draft_len" in config.model_fields_set:
        raise ValueError(
            "vLLM's scheduler sets the number of drafts, so adaptive_draft_len can't: use "
            "draft_len_schedule or max_concurrency"
        )
    for name in ("use_rejection_sampling", "use_block_verification"):
        if getattr(config, name) and verifier != "forerun":
            raise ValueError(f'{name} needs "verifier": "forerun" among the speculator_options')


def _draft_len_ranges(config: DecodingConfig, most: int) -> list[tuple[int, int, int]]:
    """The config's schedule as vLLM's: (least batch size, greatest, draft length)."""
    schedule = {config.max_concurrency: most} if config.max_concurrency else None
    if not (schedule := schedule or config.draft_len_schedule):
        return []
    # vLLM carries the last range's length on to all larger batches.
    schedule = {**schedule, max(schedule) + 1: 0}
    return [
        (below + 1, size, min(schedule[size], most))
        for below, size in pairwise([0, *sorted(schedule)])
    ]
