"""Loading a smaller model to draft for the target."""

from forerun.checkpoints.files import Checkpoint
from forerun.checkpoints.pretrained import load_tokenizer
from forerun.checkpoints.target import ModelSource, Target
from forerun.drafters import DraftModel
from forerun.drafters.formats.draft_model import check_widths
from forerun.models.draft_model import as_draft_model


def load_small_model(model: ModelSource, target: Target) -> DraftModel:
    """Any model that could be a target, in this target's dtype and on its device."""
    small = Target(model, target.dtype, target.device)
    name = small.source or type(small.model).__name__
    if small.is_sparse:
        raise ValueError(f"{name} can't be a draft model: it has sparse attention")
    ours, theirs = _ordinary_tokens(small.source), _ordinary_tokens(target.source)
    if ours is None or theirs is None:
        check_widths(small.vocab_size, target.vocab_size, name)
    elif ours != theirs:
        first = min(token for token, _ in ours.items() ^ theirs.items())
        raise ValueError(
            f"{name} can't draft for {target.source}, as it has another tokenizer: token {first} "
            f"is {ours.get(first)!r} in it, and {theirs.get(first)!r} in the target"
        )
    return as_draft_model(small, target, name)


def _ordinary_tokens(source: Checkpoint) -> dict[int, str] | None:
    """Added tokens are left out, as the releases of one family add and rename a few."""
    if not source or (tokenizer := load_tokenizer(source)) is None:
        return None
    added = tokenizer.get_added_vocab()
    return {token: text for text, token in tokenizer.get_vocab().items() if text not in added}
