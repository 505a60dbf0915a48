"""A drafter's embedding and head, borrowed from the target."""

from torch import Tensor, nn

from forerun.checkpoints.packing import packed
from forerun.checkpoints.target import Target
from forerun.drafters import Vocabulary
from forerun.kernels.verify import DraftVocab


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    """A frozen linear layer over an existing [out, in] weight."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return packed(linear)


def target_vocabulary(target: Target, token_ids: Tensor | None = None) -> Vocabulary:
    """The target's own embedding and head, or the head's rows for some ascending `token_ids`."""
    embed, head = target.model.get_input_embeddings(), target.model.get_output_embeddings()
    if token_ids is None:
        return Vocabulary(embed, head)
    subset = DraftVocab(token_ids.to(target.device), target.vocab_size)
    ids = subset.target_ids
    if len(ids) < target.vocab_size:
        head = linear_of(head.weight[ids], None if head.bias is None else head.bias[ids])
    return Vocabulary(embed, head, subset)
