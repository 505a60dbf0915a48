"""A drafter for another target loads if its shapes agree, and then only costs time."""

import warnings

from forerun.engine import LLM, GenerationStats

# Of steps, and of verified drafts.
MIN_EVIDENCE = 15
NEAR_ZERO = 0.05


def warn_if_unfit(llm: LLM, stats: GenerationStats) -> None:
    """Warns if acceptance was near zero both per draft and per step.

    Either alone can be low for a good drafter: under a large tree, or where drafting doesn't pay.
    """
    is_near_zero = stats.accepted < NEAR_ZERO * min(stats.drafted, 2 * stats.steps)
    is_settled = min(stats.steps, stats.drafted) >= MIN_EVIDENCE
    if llm.draft_model is not None and is_settled and is_near_zero:
        name = getattr(llm.worker.config, "speculative_model", None) or "the model's own drafter"
        warnings.warn(
            f"only {stats.accepted} of {stats.drafted} drafts were accepted, so {name} may not "
            "fit this target. Check that it was trained for this very model",
            stacklevel=2,
        )
