"""Growing a draft tree by path probability, for any drafter that can expand a node."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.config import ResolvedDSparkConfig, ResolvedMTPConfig
from forerun.host import Drafts, SpecMetadata
from forerun.kernels.ngram import ngram_lookup
from forerun.kernels.tree import best_nodes, top_tokens
from forerun.kernels.verify import DraftVocab
from forerun.workers.chain import scoring_temperatures
from forerun.workers.ngram import newest_tokens
from forerun.workers.step import Accepted

GRAFT_NGRAM_SIZE = 8

Expand = Callable[[Tensor, Tensor], Tensor]
"""Drafts one level. Takes its nodes' tokens [B, F], and each one's parent as an index into the
level before [B, F]. Returns the logits of their children [B, F, draft vocabulary]."""


def grow_tree(
    config: ResolvedMTPConfig | ResolvedDSparkConfig,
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
    assert config.dynamic_tree_max_topK is not None
    batch, device = len(root_logits), root_logits.device
    width = min(config.dynamic_tree_max_topK, root_logits.shape[1])
    temperatures = scoring_temperatures(step)
    suffixes = newest_tokens(accepted, step, GRAFT_NGRAM_SIZE)[:, None]

    # Candidates are numbered from 1 as they are made. The frontier starts as the root, 0.
    logits = root_logits[:, None]
    frontier = torch.zeros((batch, 1), dtype=torch.long, device=device)
    frontier_scores = torch.ones((batch, 1), device=device)
    levels: list[tuple[Tensor, Tensor, Tensor]] = []
    first_number = 1
    for depth in range(1, step.draft_len + 1):
        each_temperature = temperatures.repeat_interleave(logits.shape[1])
        tokens, chances = top_tokens(logits.flatten(0, 1), each_temperature, width)
        tokens = tokens if vocab is None else vocab.target_ids[tokens]
        if config.use_ngram_grafts:
            tokens, chances = _graft(tokens, chances, suffixes, accepted, step)
        tokens = tokens.view(batch, -1)
        scores = (frontier_scores.view(-1, 1) * chances).view(batch, -1)
        levels.append((tokens, scores, frontier.repeat_interleave(width, dim=1)))
        if depth == step.draft_len:
            break
        best = best_nodes(scores, width)
        sources, tokens = best // width, tokens.gather(1, best)
        frontier, frontier_scores = best + first_number, scores.gather(1, best)
        first_number += scores.shape[1]
        suffixes = torch.cat([select(suffixes, sources)[..., 1:], tokens[..., None]], dim=2)
        logits = expand(tokens, sources)

    tokens, scores, parents = (torch.cat(column, dim=1) for column in zip(*levels, strict=True))
    kept = best_nodes(scores, min(config.max_total_draft_tokens, scores.shape[1]))
    new_rows = torch.arange(1, kept.shape[1] + 1, device=device).expand_as(kept)
    rows = F.pad(torch.zeros_like(parents).scatter(1, kept, new_rows), (1, 0))
    survival = scores.gather(1, kept)
    tokens = tokens.gather(1, kept).masked_fill(survival == 0, -1)
    return Drafts(tokens, rows.gather(1, parents.gather(1, kept)), survival)


def select(states: Tensor, sources: Tensor) -> Tensor:
    """Each node's share [B, F, D] of its parent level's `states` [B, F', D]."""
    return states.gather(1, sources[..., None].expand(-1, -1, states.shape[2]))


def graft_share(matched: Tensor) -> Tensor:
    """How much of a node's probability goes to the successor of a match of that many tokens.

    The line is fitted for likelihood, with the example head on prompts that its target wrote.
    """
    return (0.12 * matched - 0.09).clamp(min=0)


def _graft(
    tokens: Tensor, chances: Tensor, suffixes: Tensor, accepted: Accepted, step: SpecMetadata
) -> tuple[Tensor, Tensor]:
    """Mixes each node's n-gram continuation into its children, which are [B * F, width]."""
    history = step.history
    matched, successors = ngram_lookup(history, step.slots, accepted.ends + 1, suffixes)
    copied = history[step.slots[:, None], successors].view(-1, 1)
    share = graft_share(matched).view(-1, 1)
    is_copied = tokens == copied
    mixed = (chances * (1 - share) + share * is_copied).clamp(max=1)
    chances = torch.cat([mixed, share * ~is_copied.any(1, keepdim=True)], dim=1)
    best = best_nodes(chances, tokens.shape[1])
    return torch.cat([tokens, copied], dim=1).gather(1, best), chances.gather(1, best)
