"""Where the plug-in meets vLLM's sampler: it sees the logits, and may verify the drafts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from forerun.integrations.vllm import internals

Verify = Callable[[Tensor, Any], tuple[Tensor, Tensor]]


class _SamplerFor:
    """vLLM's sampler, but with a verifier to draw for real requests, even those with no drafts."""

    def __init__(self, sampler: Any, verifier: Any, is_real: Callable[[Any], bool]) -> None:
        self._sampler, self._verifier, self._is_real = sampler, verifier, is_real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        return (self._verifier if self._is_real(batch) else self._sampler)(logits, batch)


def model_state_for(
    see_logits: Callable[[Tensor], None], verify: Verify | None, is_real: Callable[[Any], bool]
) -> type:
    """vLLM's `ModelState`, which is how a model customises sampling.

    Args:
        verify: As in `internals.rejection_sampler_with`. None keeps vLLM's own rule and noise.
        is_real: Tells a batch of requests from a dummy run's.
    """

    class ForerunModelState(internals.DefaultModelState):
        def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
            see_logits(logits := super().compute_sample_logits(hidden_states))
            return logits

        def custom_sampler(self, sampler: Any) -> tuple[Any, Any] | None:
            if verify is None:
                return None
            make = internals.rejection_sampler_with(verify)
            verifier = make(sampler, self.vllm_config.speculative_config, self.device)
            return _SamplerFor(sampler, verifier, is_real), verifier

    return ForerunModelState
