"""A few requests of a call: their rows, the edits to those rows, and their result."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.kernels.caching import cached_property
from forerun.kernels.verify.batch import EDITS, Feature, FloatField, IntField
from forerun.kernels.verify.history import ONE_OUTPUT
from forerun.kernels.verify.noise import Stream
from forerun.kernels.verify.torch_backend import noise
from forerun.kernels.verify.torch_backend.distribution import Options
from forerun.kernels.verify.types import Problem, VerifyOutput


class Step(NamedTuple):
    """What B requests emit, in at most T tokens each.

    Attributes:
        tokens: [B, T], padded with -1.
        path: [B, T], padded with -1.
        last: [B, 1], the depth of each request's last token.
        error: [B, 1] bool.
        thinking: [B] bool.
    """

    tokens: Tensor
    path: Tensor
    last: Tensor
    error: Tensor
    thinking: Tensor | None = None

    def write(self, out: VerifyOutput, chunk: slice) -> None:
        tokens, path, lengths, error = out.tokens, out.path, out.lengths, out.error
        batch, width = self.tokens.shape
        # At batch 1, each view costs as much as a copy.
        if (batch, width) != tokens.shape:
            tokens, path = (each[chunk].fill_(-1)[:, :width] for each in (tokens, path))
            lengths, error = lengths[chunk], error[chunk]
        tokens.copy_(self.tokens)
        path.copy_(self.path)
        lengths.copy_(self.last.view(batch)).add_(1)
        error.copy_(self.error.view(batch))
        if out.thinking is not None and self.thinking is not None:
            out.thinking[chunk] = self.thinking


def first_columns(tensor: Tensor, count: int) -> Tensor:
    return tensor if tensor.shape[1] == count else tensor[:, :count]


class Requests:
    """The B requests in `chunk`.

    Attributes:
        drafts: [B, N] int64, with -1 for those that have no row.
        levels: 0..max_depth.
        unusable: [B] bool: the request's offsets give it no root. None without offsets.
    """

    def __init__(self, problem: Problem, chunk: slice | Tensor) -> None:
        self.problem = problem
        self.chunk = chunk
        batch = problem.draft_tokens.shape[0]
        self._is_whole = isinstance(chunk, slice) and chunk == slice(0, batch)
        self.features = problem.params.features
        self.vocab_size = problem.target_logits.shape[-1]
        self.device = problem.params.device
        self.drafts = self.own(problem.draft_tokens).long()
        self.levels = self.arange(0, problem.max_depth + 1)
        self.unusable: Tensor | None = None
        if problem.offsets is not None:
            num_rows = len(problem.target_logits)
            first, end = self.own(problem.offsets[:-1]), self.own(problem.offsets[1:])
            self.unusable = (first < 0) | (end <= first) | (end > num_rows)
            self._first_row = first[:, None]
            has_row = self._first_row + self.arange(1, self.drafts.shape[1] + 1) < end[:, None]
            self.drafts = self.drafts.where(has_row, -1)

    def own(self, tensor: Tensor) -> Tensor:
        """These requests' part of a tensor that has an entry for each request of the call."""
        return tensor if self._is_whole else tensor[self.chunk]

    def arange(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.device)

    def in_vocabulary(self, tokens: Tensor) -> Tensor:
        return (tokens >= 0) & (tokens < self.vocab_size)

    @cached_property
    def positions(self) -> Tensor:
        """[B, 1]"""
        return self.problem.positions[self.chunk, None]

    @cached_property
    def slots(self) -> Tensor:
        slots = self.problem.slots
        return (self.arange(0, len(self.problem.positions)) if slots is None else slots)[self.chunk]

    @cached_property
    def options(self) -> Options:
        slots = self.chunk if self.problem.slots is None else self.slots
        return Options.of(self.problem.params, slots)

    @cached_property
    def forced_count(self) -> Tensor | None:
        """[B, 1]: how many drafts each request must accept, if it has them."""
        forced = self.problem.forced_acceptance
        if forced is None:
            return None
        whole, fraction = divmod(min(forced, self.problem.max_depth), 1)
        uniform = noise.uniforms(self.options.key, self.positions, Stream.FORCED, 1)[:, 0]
        return int(whole) + (uniform < fraction)

    def rows(self, tensor: Tensor, nodes: Tensor) -> Tensor:
        """Rows `nodes`, [B, P] or `levels`, of the logits or the bitmask: [B * P, columns]."""
        if self.problem.offsets is not None:
            rows = (self._first_row + nodes).clamp_(0, len(tensor) - 1)
            return tensor.index_select(0, rows.flatten())
        tensor = self.own(tensor)
        if nodes is self.levels:
            return first_columns(tensor, nodes.shape[0]).flatten(0, 1)
        if len(tensor) > 1 and tensor.stride(0) != tensor.shape[1] * tensor.stride(1):
            return tensor[self.arange(0, len(tensor))[:, None], nodes].flatten(0, 1)
        # One flat index copies whole rows, where a pair copies element by element.
        first_row = self.arange(0, len(tensor))[:, None] * tensor.shape[1]
        return tensor.flatten(0, 1).index_select(0, (first_row + nodes).flatten())

    def edited_chains(self, levels: Tensor) -> Tensor:
        """`edited_logits` for the rows of chains, where a node's number is its depth."""
        counts_drafts = Feature.PENALTIES in self.features and self.problem.max_depth
        path = [self.drafts[:, : self.problem.max_depth]] if counts_drafts else []
        return self.edited_logits(levels, levels, path)

    def edited_logits(self, nodes: Tensor, depths: Tensor | int, path: list[Tensor]) -> Tensor:
        """The target's rows after bias, masks and penalties: [B * P, V].

        Args:
            nodes: [B, P], or `levels`.
            depths: [B, P], [P], or one for all: how many drafts lead to each node.
            path: those drafts, in [B, any] pieces. A node counts the first `depth` of them.
        """
        problem = self.problem
        logits = self.rows(problem.target_logits, nodes)
        if problem.bitmask is None and not self.features & EDITS:
            return logits
        # Masks are added, not assigned, so that they don't hide a NaN.
        shape = (self.drafts.shape[0], nodes.shape[-1], -1)
        edited = logits.to(torch.float32, copy=True).reshape(shape)
        if problem.params.biases is not None and problem.params.max_biased:
            self._add_biases(edited, problem.params.biases, depths)
        if problem.bitmask is not None:
            words = self.rows(problem.bitmask, nodes)
            banned = (words[..., None] >> self.arange(0, 32).int() & 1 == 0).reshape(shape)
            edited += torch.where(banned[..., : self.vocab_size], -math.inf, 0.0)
        if problem.counts is not None and Feature.PENALTIES in self.features:
            edited = self._penalise(edited, problem.counts, depths, path)
        return edited.flatten(0, 1)

    def _add_biases(self, logits: Tensor, biases: Tensor, depths: Tensor | int) -> None:
        width = self.problem.params.max_biased
        ids, early, late = biases[:, :width][self.slots, None].unbind(3)
        in_use = self.arange(0, width) < self.options[IntField.NUM_BIASED][..., None]
        in_use &= ids < self.vocab_size
        is_early = self.positions + depths < self.options[IntField.FIRST_STOP_POSITION]
        values = torch.where(is_early[..., None], early, late).view(torch.float32).where(in_use, 0)
        logits.scatter_add_(2, ids.where(in_use, 0).long().expand_as(values), values)

    def _penalise(
        self, logits: Tensor, history: Tensor, depths: Tensor | int, path: list[Tensor]
    ) -> Tensor:
        counts = history[self.slots, None].repeat(1, logits.shape[1], 1)
        if path:
            tokens = torch.cat(path, 1)[:, None].expand(-1, logits.shape[1], -1)
            on_path = self.arange(0, tokens.shape[2]) < torch.as_tensor(depths)[..., None]
            increments = (on_path.int() * ONE_OUTPUT).expand_as(tokens)
            counts.scatter_add_(2, tokens.clamp(0, self.vocab_size - 1), increments)
        repetition, presence, frequency = (
            self.options[field][..., None]
            for field in (FloatField.REPETITION, FloatField.PRESENCE, FloatField.FREQUENCY)
        )
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        times = (counts >> 1).float()
        return repeated.where(counts > 0, logits) - (frequency * times + presence * times.sign())
