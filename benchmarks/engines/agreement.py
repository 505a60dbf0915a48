"""Whether a contender runs the same model as transformers."""

import torch
from transformers import PreTrainedModel

# bfloat16's rounding flips near-ties, by a few steps of 1/8. A wrong model misses by far more.
MAX_MARGIN = 1.0


@torch.no_grad()
def check_greedy(name: str, model: PreTrainedModel, prompt: list[int], output: list[int]) -> None:
    """Raises unless each token of `output` is, but for rounding, `model`'s best at its place."""
    logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
    margins = logits.amax(1) - logits[range(len(output)), output]
    if not margins.max() <= MAX_MARGIN:
        raise ValueError(
            f"{name} disagrees with transformers: the logit of its token {margins.argmax() + 1} is "
            f"{margins.max():.2f} below the best"
        )
