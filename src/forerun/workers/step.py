"""The two ends of a step, which every worker shares: `accept` first, and `commit` last."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.config import DecodingConfig
from forerun.host import AttentionMetadata, Drafts, SpecMetadata, WorkerOutput
from forerun.kernels.step import DraftTensors, emit_tokens, stage_drafts
from forerun.kernels.verify import DraftVocab, RelaxedAcceptance, VerifyOutput, verify
from forerun.workers.base import phase


@dataclass(frozen=True, eq=False)
class Accepted:
    """The outcome of verification.

    Attributes:
        tokens, lengths, error: As in `verified`, but padding and unfinished prompts emit nothing.
        kept_rows: [B], how many of a request's rows in the target's pass stay in its sequence.
        ends: [B], the position of its newest token: the first that the target hasn't kept.
        newest: [B], that token.
    """

    verified: VerifyOutput
    tokens: Tensor
    lengths: Tensor
    error: Tensor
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
        if step.verdict is None:
            verified = _verify(config, logits, step, draft_vocab)
        else:
            verified = _follow_verdict(step, *step.verdict)
        if requests.ranks is not None:
            fields = {name: value for name, value in vars(verified).items() if value is not None}
            agreed = requests.ranks.agree(*fields.values())
            verified = VerifyOutput(**dict(zip(fields, agreed, strict=True)))

        # Keyed by position, so a repeated step writes the same again.
        emitted = emit_tokens(verified, layout, step.phases, step.first_positions, requests.tokens)
        return Accepted(verified, *emitted)


def _verify(
    config: DecodingConfig,
    logits: Tensor,
    step: SpecMetadata,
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
        step.first_positions,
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
        if (size := drafts.tokens.shape[1]) > requests.needs.max_drafts:
            raise ValueError(
                f"{size} drafts, but the worker's needs() allow {requests.needs.max_drafts}"
            )
        raw = DraftTensors(drafts.tokens, drafts.parents, drafts.survival)
        if requests.ranks is not None:
            raw = DraftTensors(*requests.ranks.agree(*raw))
        cleaned, next_new_tokens, store_drafts = stage_drafts(
            raw, slots, accepted.lengths, accepted.newest, requests.waiting_drafts
        )
        writes = list(state)
        if drafts.logits is not None:
            shape = (requests.needs.max_drafts, drafts.logits.shape[2])
            drawn_from = requests.buffer("draft_logits", shape, drafts.logits.dtype)
            writes.append((drawn_from[:, :size], drafts.logits))
        if verified.thinking is not None:
            thinking = verified.thinking.where(accepted.lengths > 0, requests.thinking[slots])
            writes.append((requests.thinking, thinking))
        output = WorkerOutput(
            new_tokens=accepted.tokens,
            new_tokens_lens=accepted.lengths,
            path=verified.path,
            error=accepted.error,
            verified_drafts=step.drafts,
            next_drafts=Drafts(*cleaned, drafts.logits),
            next_new_tokens=next_new_tokens,
            logprobs=verified.logprobs,
            top_tokens=verified.top_tokens,
            top_logprobs=verified.top_logprobs,
        )
        counts = requests.counts
        count_tokens = counts and counts.stage(slots, output.new_tokens, accepted.lengths)
        attn_metadata.commit_path(step.layout, verified.path)

        # Nothing below allocates.
        store_drafts()
        if count_tokens:
            count_tokens()
        for buffer, rows in writes:
            buffer.index_copy_(0, slots, rows)
        return output
