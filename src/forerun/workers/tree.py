"""Growing a draft tree by path probability, for any drafter that can expand a node."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.config import TreeDecodingConfig
from forerun.host import Drafts, SpecMetadata
from forerun.kernels.ngram import ngram_lookup
from forerun.kernels.tree import best_nodes, score_children, top_tokens
from forerun.kernels.verify import DraftVocab
from forerun.workers.chain import scoring_temperatures
from forerun.workers.rows import newest_tokens
from forerun.workers.step import Accepted

NGRAM_SIZE = 8

Expand = Callable[[Tensor, Tensor], Tensor]
"""Drafts one level. Takes its nodes' tokens [B, F], and each one's parent as an index into the
level before [B, F]. Returns the logits of their children [B, F, draft vocabulary]."""


def grow_tree(
    config: TreeDecodingConfig,
    accepted: Accepted,
    step: SpecMetadata,
    vocab: DraftVocab | None,
    root_logits: Tensor,
    expand: Expand,
) -> Drafts:
    """Expands the likeliest nodes of each level, and keeps the likeliest of all that it met.

    A child never outscores its parent and ties go to the earlier node, so those form a tree.

    Args:
        root_logits: [B, draft vocabulary], for the token after the newest.
    """
    batch, device = len(root_logits), root_logits.device
    width = min(config.tree_width, root_logits.shape[1])
    temperatures = scoring_temperatures(step)
    frontier_temperatures = temperatures.repeat_interleave(width)
    target_ids = None if vocab is None else vocab.target_ids
    ngrams = _NGrams(accepted, step) if getattr(config, "use_ngram_grafts", False) else None

    # Candidates are numbered from 1 as they are made. The frontier starts as the root, 0.
    logits = root_logits
    frontier = torch.zeros((batch, 1), dtype=torch.long, device=device)
    frontier_scores = torch.ones(batch, device=device)
    levels: list[tuple[Tensor, Tensor, Tensor]] = []
    first_number = 1
    for depth in range(1, step.draft_len + 1):
        likeliest = top_tokens(logits, temperatures, width)
        candidates = None if ngrams is None else ngrams.look_up()
        children = score_children(*likeliest, frontier_scores, target_ids, candidates)
        tokens, scores = (each.view(batch, -1) for each in children)
        levels.append((tokens, scores, frontier))
        if depth == step.draft_len:
            break
        best = best_nodes(scores, width)
        sources, tokens = best // width, tokens.gather(1, best)
        frontier, frontier_scores = best + first_number, scores.gather(1, best).flatten()
        first_number += scores.shape[1]
        if ngrams is not None:
            ngrams.descend(tokens, sources)
        logits, temperatures = expand(tokens, sources).flatten(0, 1), frontier_temperatures

    tokens, scores, expanded = (torch.cat(column, dim=1) for column in zip(*levels, strict=True))
    kept = best_nodes(scores, min(config.max_drafts, scores.shape[1]))
    new_rows = torch.arange(1, kept.shape[1] + 1, device=device).expand_as(kept)
    rows = F.pad(torch.zeros_like(tokens).scatter(1, kept, new_rows), (1, 0))
    survival = scores.gather(1, kept)
    tokens = tokens.gather(1, kept).masked_fill(survival == 0, -1)
    return Drafts(tokens, rows.gather(1, expanded.gather(1, kept // width)), survival)


def select(states: Tensor, sources: Tensor) -> Tensor:
    """Each node's row [B, F, D] of its parent level's `states` [B, F', D]."""
    return states.gather(1, sources[..., None].expand(-1, -1, states.shape[2]))


def ngram_weight(matched: Tensor) -> Tensor:
    """How much of a node's probability goes to the successor of a match of that many tokens.

    The line is fitted for likelihood, with the example head on prompts that its target wrote.
    """
    return (0.12 * matched - 0.09).clamp(min=0)


class _NGrams:
    """Looks each frontier node's last tokens up in its request's text."""

    def __init__(self, accepted: Accepted, step: SpecMetadata) -> None:
        self._history, self._slots, self._lengths = step.history, step.slots, accepted.ends + 1
        self._suffixes = newest_tokens(accepted, step, NGRAM_SIZE)[:, None]
        self._weights = ngram_weight(torch.arange(NGRAM_SIZE + 1, device=step.slots.device))

    def look_up(self) -> tuple[Tensor, Tensor]:
        """Each node's n-gram candidate and its weight, for `score_children`."""
        history, slots = self._history, self._slots
        matched, successors = ngram_lookup(history, slots, self._lengths, self._suffixes)
        return history[slots[:, None], successors].flatten(), self._weights[matched].flatten()

    def descend(self, tokens: Tensor, sources: Tensor) -> None:
        """Moves on to the next level. The arguments are those of `Expand`."""
        earlier = select(self._suffixes[..., 1:], sources)
        self._suffixes = torch.cat([earlier, tokens[..., None]], dim=2)
