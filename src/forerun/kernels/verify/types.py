"""What the verifier takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from forerun.kernels.verify.batch import Feature, SamplingBatch

Method = Literal["match", "rejection", "block"]

MAX_DRAFTS = 256


class DraftVocab:
    """A drafter's vocabulary as a subset of the target's.

    Columns of the draft logits beyond `len(target_ids)` are padding, and are ignored.

    Attributes:
        target_ids: [Vd] int64, ascending: the target's id for each column of the draft logits.
        columns: [V] int32: each target id's column, or -1.
    """

    def __init__(self, target_ids: Tensor | Sequence[int], vocab_size: int) -> None:
        ids = torch.as_tensor(target_ids)
        if ids.ndim != 1 or len(ids) == 0 or ids.is_floating_point():
            raise ValueError("target_ids must be a non-empty vector of integers")
        if ids[0] < 0 or ids[-1] >= vocab_size or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"target_ids must ascend strictly, within 0..{vocab_size - 1}")
        self.vocab_size = vocab_size
        self.target_ids = ids.long().contiguous()
        self.columns = torch.full((vocab_size,), -1, dtype=torch.int32, device=ids.device)
        self.columns[self.target_ids] = torch.arange(len(ids), dtype=torch.int32, device=ids.device)


@dataclass(frozen=True)
class RelaxedAcceptance:
    """A lossy rule for the thinking phase, which runs from `begin_token` to `end_token`.

    There, a draft is also accepted if it is among the target's `topk` best tokens and its
    probability is within `delta` of the best one's. Probabilities are those before truncation,
    at the request's temperature, or at 1 if it is greedy.
    """

    topk: int
    delta: float
    begin_token: int
    end_token: int

    def __post_init__(self) -> None:
        if self.topk < 1 or not self.delta >= 0:
            raise ValueError(f"relaxed acceptance needs topk >= 1 and delta >= 0, got {self}")
        if self.begin_token == self.end_token:
            raise ValueError("the thinking phase needs different begin and end tokens")


@dataclass(frozen=True)
class VerifyOutput:
    """One step's result. Integer tensors are int32.

    Attributes:
        tokens: [B, N+1], the accepted drafts and then one token of the target's; padded with -1.
        lengths: [B], each at least 1.
        path: [B, N+1], the request's logits row that emitted each token; padded with -1.
        error: [B] bool. The request's last token is a stand-in, 0, as its row gave none.
        logprobs: [B, N+1] float32, from the raw logits; padded with 0. None if no slot asks.
        top_logprobs: [B, N+1, n] float32, best first; padded with -inf.
        top_tokens: [B, N+1, n], padded with -1.
        thinking: [B] bool, the state after `tokens`. None without relaxed acceptance.
    """

    tokens: Tensor
    lengths: Tensor
    path: Tensor
    error: Tensor
    logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
    top_tokens: Tensor | None = None
    thinking: Tensor | None = None

    @staticmethod
    def layout(
        batch: int, num_drafts: int, params: SamplingBatch, thinking: bool
    ) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each field that a call fills."""
        rows = (batch, num_drafts + 1)
        fields: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "tokens": (rows, torch.int32),
            "lengths": ((batch,), torch.int32),
            "path": (rows, torch.int32),
            "error": ((batch,), torch.bool),
        }
        if Feature.LOGPROBS in params.features:
            fields["logprobs"] = (rows, torch.float32)
            fields["top_logprobs"] = ((*rows, params.num_logprobs), torch.float32)
            fields["top_tokens"] = ((*rows, params.num_logprobs), torch.int32)
        if thinking:
            fields["thinking"] = ((batch,), torch.bool)
        return fields

    @classmethod
    def empty(
        cls, batch: int, num_drafts: int, params: SamplingBatch, *, thinking: bool = False
    ) -> Self:
        """Uninitialised buffers, for `verify(..., out=)`."""
        return cls(
            **{
                name: torch.empty(shape, dtype=dtype, device=params.device)
                for name, (shape, dtype) in cls.layout(batch, num_drafts, params, thinking).items()
            }
        )


@dataclass(slots=True)
class Problem:
    """One call's arguments, as `verify` describes them, on their way to a back end.

    `draft_logits` is None whenever the rule is to draw and compare.
    """

    target_logits: Tensor
    draft_tokens: Tensor
    params: SamplingBatch
    positions: Tensor
    parents: Tensor | None
    draft_logits: Tensor | None
    method: Method
    slots: Tensor | None
    offsets: Tensor | None
    counts: Tensor | None
    bitmask: Tensor | None
    draft_vocab: DraftVocab | None
    relaxed: RelaxedAcceptance | None
    thinking: Tensor | None
    forced_acceptance: float | None
    max_depth: int
