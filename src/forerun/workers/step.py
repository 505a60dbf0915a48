"""The two ends of a step, which every worker shares: `accept` first, and `commit` last."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.config import DecodingConfig
from forerun.host import AttentionMetadata, Drafts, Phase, SpecMetadata, WorkerOutput
from forerun.kernels.verify import DraftVocab, RelaxedAcceptance, VerifyOutput, verify
from forerun.workers.base import phase


@dataclass(frozen=True, eq=False)
class Accepted:
    """The outcome of verification.

    Attributes:
        lengths: [B], the number of emitted tokens; 0 for padding and for an unfinished prompt.
        kept_rows: [B], how many of a request's rows in the target's pass stay in its sequence.
        ends: [B], the position of its newest token: the first that the target hasn't kept.
        newest: [B], that token.
    """

    verified: VerifyOutput
    lengths: Tensor
    kept_rows: Tensor
    ends: Tensor
    newest: Tensor


def accept(
    config: DecodingConfig,
    logits: Tensor,
    step: SpecMetadata,
    draft_vocab: DraftVocab | None = None,
) -> Accepted:
    """Verifies the step's drafts, and writes the emitted tokens to their places in the table.

    Args:
        logits: [R, V], the target's. They aren't read if the host gave its own verdict.
        draft_vocab: The target ids of the columns of `Drafts.logits`, if they are a subset.
    """
    requests, layout = step.requests, step.layout
    with phase("verify"):
        decodes = step.phases == Phase.DECODE
        first_positions = layout.starts + torch.where(decodes, 1, layout.row_counts)
        if step.verdict is None:
            verified = _verify(config, logits, step, first_positions, draft_vocab)
        else:
            verified = _follow_verdict(step, *step.verdict)
        if requests.ranks is not None:
            fields = {name: value for name, value in vars(verified).items() if value is not None}
            agreed = requests.ranks.agree(*fields.values())
            verified = VerifyOutput(**dict(zip(fields, agreed, strict=True)))

        lengths = verified.lengths * (step.phases >= Phase.LAST_CHUNK)
        depths = torch.arange(verified.tokens.shape[1], device=lengths.device)
        # Keyed by position, so a repeated step writes the same again.
        columns = torch.where(depths < lengths[:, None], first_positions[:, None] + depths, -1)
        requests.tokens[step.slots[:, None], columns] = verified.tokens.long()
        kept_rows = torch.where(decodes, lengths, layout.row_counts)
        ends = layout.starts + kept_rows
        return Accepted(verified, lengths, kept_rows, ends, requests.tokens[step.slots, ends])


def _verify(
    config: DecodingConfig,
    logits: Tensor,
    step: SpecMetadata,
    first_positions: Tensor,
    draft_vocab: DraftVocab | None,
) -> VerifyOutput:
    requests, drafts = step.requests, step.drafts
    width = drafts.tokens.shape[1]
    relaxed = None
    if markers := requests.needs.thinking_tokens:
        relaxed = RelaxedAcceptance(config.relaxed_topk, config.relaxed_delta, *markers)
    drawn_from = requests.draft_logits
    draft_logits = None if drawn_from is None or not width else drawn_from[step.slots, :width]
    return verify(
        logits,
        drafts.tokens,
        requests.sampling,
        first_positions,
        parents=drafts.parents if requests.needs.branches else None,
        draft_logits=draft_logits,
        method=config.method,
        slots=step.slots,
        offsets=step.logit_offsets,
        history=requests.counts,
        bitmask=step.bitmask,
        draft_vocab=None if draft_logits is None else draft_vocab,
        relaxed=relaxed,
        thinking=None if relaxed is None else requests.thinking[step.slots],
        forced_acceptance=step.forced_acceptance,
        max_depth=requests.needs.max_depth,
    )


def _follow_verdict(step: SpecMetadata, tokens: Tensor, lengths: Tensor) -> VerifyOutput:
    """Finds the path that the host's own sampler took. Leaving the drafts is an error."""
    needs, drafts = step.requests.needs, step.drafts
    if needs.thinking_tokens:
        raise ValueError("use_relaxed_acceptance_for_thinking needs Forerun's own verifier")
    batch, width = drafts.tokens.shape
    if tokens.ndim != 2 or (len(tokens), *lengths.shape) != (batch, batch):
        shapes = f"{list(tokens.shape)} and {list(lengths.shape)}"
        raise ValueError(f"a verdict on {batch} requests can't have shapes {shapes}")
    depths = torch.arange(width + 1, device=tokens.device)
    error = (lengths < 1) | (lengths > min(width, needs.max_depth) + 1)
    lengths = lengths.clamp(1, min(width, needs.max_depth) + 1)
    is_past = depths >= lengths[:, None]
    given = F.pad(tokens, (0, width + 1 - tokens.shape[1]), value=-1)
    # Drafters look every emitted token up, even in a request that fails.
    tokens = given.clamp(0, step.requests.vocab_size - 1).masked_fill(is_past, -1)
    path = depths.repeat(batch, 1)
    if needs.branches:
        for depth in range(min(needs.max_depth, width)):
            is_next = (drafts.parents == path[:, depth, None]) & (
                drafts.tokens == tokens[:, depth, None]
            )
            path[:, depth + 1] = is_next.int().argmax(1) + 1
    taken = path[:, 1:] - 1
    strays = drafts.tokens.gather(1, taken) != tokens[:, :-1]
    strays |= drafts.parents.gather(1, taken) != path[:, :-1]
    error |= (strays & ~is_past[:, 1:]).any(1) | ((tokens != given) & ~is_past).any(1)
    return VerifyOutput(tokens.int(), lengths.int(), path.masked_fill(is_past, -1).int(), error)


def commit(
    accepted: Accepted,
    drafts: Drafts | None,
    attn_metadata: AttentionMetadata,
    step: SpecMetadata,
    state: Sequence[tuple[Tensor, Tensor]] = (),
) -> WorkerOutput:
    """Makes every write that a repeated step couldn't undo, once nothing else can fail.

    Args:
        drafts: The drafts for the next step, if any.
        state: The worker's own writes: pairs of a [slots, ...] buffer and its [B, ...] new rows.
    """
    requests, verified, slots = step.requests, accepted.verified, step.slots
    with phase("commit"):
        if drafts is None:
            drafts = Drafts.none(len(slots), slots.device)
        emits = accepted.lengths > 0
        silent = ~emits[:, None]
        tokens = drafts.tokens.long().masked_fill(silent, -1)
        survival = drafts.survival.float().nan_to_num(0).masked_fill(tokens < 0, 0)
        parents = drafts.parents.long()
        if requests.ranks is not None:
            tokens, parents, survival = requests.ranks.agree(tokens, parents, survival)
        drafts = Drafts(tokens, parents, survival, drafts.logits)
        spare = (0, requests.needs.max_drafts - tokens.shape[1])
        if spare[1] < 0:
            raise ValueError(
                f"{tokens.shape[1]} drafts, but the worker's needs() allow "
                f"{requests.needs.max_drafts}"
            )
        writes = [
            *state,
            (requests.draft_tokens, F.pad(drafts.tokens, spare, value=-1)),
            (requests.draft_parents, F.pad(drafts.parents, spare)),
            (requests.draft_survival, F.pad(drafts.survival, spare)),
        ]
        if drafts.logits is not None:
            shape = (requests.needs.max_drafts, drafts.logits.shape[2])
            drawn_from = requests.buffer("draft_logits", shape, drafts.logits.dtype)
            writes.append((drawn_from[:, : tokens.shape[1]], drafts.logits))
        if verified.thinking is not None:
            thinking = torch.where(emits, verified.thinking, requests.thinking[slots])
            writes.append((requests.thinking, thinking))
        output = WorkerOutput(
            new_tokens=verified.tokens.masked_fill(silent, -1),
            new_tokens_lens=accepted.lengths,
            path=verified.path,
            error=verified.error & emits,
            verified_drafts=step.drafts,
            next_drafts=drafts,
            next_new_tokens=torch.cat([accepted.newest[:, None], drafts.tokens], dim=1),
            logprobs=verified.logprobs,
            top_tokens=verified.top_tokens,
            top_logprobs=verified.top_logprobs,
        )
        counts = requests.counts
        count_tokens = counts and counts.stage(slots, output.new_tokens, accepted.lengths)
        attn_metadata.commit_path(step.layout, verified.path)

        # Nothing below allocates.
        if count_tokens:
            count_tokens()
        for buffer, rows in writes:
            buffer.index_copy_(0, slots, rows)
        return output
