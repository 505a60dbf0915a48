"""Sampling options as slot-indexed device tensors."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, IntFlag
from typing import NamedTuple, Self

import torch
from torch import Tensor

from forerun.config.sampling import MAX_LOGIT_BIASES, MAX_LOGPROBS, MAX_STOP_TOKENS, SamplingParams
from forerun.kernels import backend
from forerun.kernels.upload import upload
from forerun.kernels.verify.noise import seed_key
from forerun.kernels.verify.schedule import ARRIVAL_COUNTERS

MAX_EOS_TOKENS = 64
MAX_BIASED_TOKENS = MAX_LOGIT_BIASES + MAX_STOP_TOKENS + MAX_EOS_TOKENS

_IDLE = SamplingParams(temperature=0, seed=0)
# Keeps 1 / temperature finite and above zero in float32.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30


class Feature(IntFlag):
    """Work that a launcher leaves out unless some slot needs it."""

    SAMPLING = 1
    TOP_K = 2
    TOP_P = 4
    MIN_P = 8
    BIAS = 16
    """`logit_bias` and `min_tokens`."""
    PENALTIES = 32
    LOGPROBS = 64


TRUNCATION = Feature.TOP_K | Feature.TOP_P | Feature.MIN_P
EDITS = Feature.BIAS | Feature.PENALTIES


class FloatField(IntEnum):
    """The rows of `SamplingBatch.floats`."""

    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3
    PRESENCE = 4
    FREQUENCY = 5


class IntField(IntEnum):
    """The rows of `SamplingBatch.ints`."""

    KEY = 0
    TOP_K = 1
    FIRST_STOP_POSITION = 2
    NUM_BIASED = 3
    FEATURES = 4
    NUM_LOGPROBS = 5


class _Needs(NamedTuple):
    features: int = 0
    num_logprobs: int = 0
    num_biased: int = 0
    vocab_size: int = 0
    top_k: int = 0
    top_p_alone: bool = False


class _Slot(NamedTuple):
    floats: list[float]
    ints: list[int]
    biases: dict[int, tuple[float, float]]
    needs: _Needs


class SamplingBatch:
    """The sampling options of `num_slots` requests. A slot is greedy until it is set.

    Every update is made in place, so a captured CUDA graph sees it. A graph holds only the work
    for the `signature` at its capture, though, and flags as an `error` any request that needs
    more. Keep one graph per signature, or `reserve` features before capturing.

    Attributes:
        temperature: [slots] float32; 0 is greedy.
        features: what the slots in use need, and what is reserved. On a GPU, also what the same
            kernel serves, so that there are few signatures.
        num_logprobs: the most top tokens that any slot asks for.
        floats: [FloatField, slots] float32.
        ints: [IntField, slots] int64.
        biases: [slots, MAX_BIASED_TOKENS, 3] int32, once a slot has needed it. A slot's first
            `NUM_BIASED` entries hold ascending token ids, each with the float32 bits of its
            bias before `FIRST_STOP_POSITION` and from there on.
        arrivals: counters through which a kernel's programs meet; zero between launches. So
            calls that share a batch must not overlap on different CUDA streams.
    """

    def __init__(self, num_slots: int, device: torch.device | str = "cpu") -> None:
        if num_slots < 1:
            raise ValueError(f"a SamplingBatch needs at least one slot, got {num_slots}")
        idle = _encode(_IDLE, 0, ())
        self.num_slots = num_slots
        device = torch.device(device)
        self.floats = upload([idle.floats], device, torch.float32).T.repeat(1, num_slots)
        self.ints = upload([idle.ints], device).T.repeat(1, num_slots)
        self.biases: Tensor | None = None
        self.arrivals = torch.zeros(ARRIVAL_COUNTERS, dtype=torch.int32, device=device)
        self.device = self.floats.device
        self.temperature = self.floats[FloatField.TEMPERATURE]
        self._needs = [idle.needs] * num_slots
        self._tally = Counter({idle.needs: num_slots})
        self._reserved = _Needs()
        self._summarise()

    @classmethod
    def from_params(
        cls,
        params: Sequence[SamplingParams],
        device: torch.device | str = "cpu",
        *,
        prompt_lens: Sequence[int] | None = None,
        eos_token_ids: Iterable[int] = (),
    ) -> Self:
        """A batch whose slot `i` holds `params[i]`. See `set` for the keywords."""
        batch = cls(len(params), device)
        eos_token_ids = tuple(eos_token_ids)
        requests = zip(params, prompt_lens or [0] * len(params), strict=True)
        batch._write(0, [_encode(*request, eos_token_ids) for request in requests])
        return batch

    def set(
        self,
        slot: int,
        params: SamplingParams,
        *,
        prompt_len: int = 0,
        eos_token_ids: Iterable[int] = (),
    ) -> None:
        """Gives `slot` to a request, with a fresh seed if it has none.

        Its stop tokens and `eos_token_ids` can't be drawn before position
        `prompt_len + params.min_tokens`.
        """
        if not 0 <= slot < self.num_slots:
            raise IndexError(f"slot {slot} is outside this batch's {self.num_slots} slots")
        self._write(slot, [_encode(params, prompt_len, tuple(eos_token_ids))])

    def clear(self, slot: int) -> None:
        """Makes `slot` greedy again, with no other option."""
        self.set(slot, _IDLE)

    def reserve(self, features: Feature, num_logprobs: int = 0) -> None:
        """Keeps features on though no slot needs them, for a graph that must serve them later."""
        if not 0 <= num_logprobs <= MAX_LOGPROBS:
            raise ValueError(f"num_logprobs must be in 0..{MAX_LOGPROBS}, got {num_logprobs}")
        if features & TRUNCATION:
            features |= Feature.SAMPLING
        if num_logprobs:
            features |= Feature.LOGPROBS
        self._reserved = _Needs(features, num_logprobs)
        self._summarise()

    def usual_signatures(self) -> Iterator[tuple[Feature, int]]:
        """Takes on in turn the signatures of truncated, sampled and greedy requests.

        Run your steps under each at start-up, while no slot is set. Requests that have only a
        temperature, top-k, top-p or min-p then compile nothing.
        """
        reserved = self._reserved
        try:
            for features in (TRUNCATION, Feature.SAMPLING, Feature(0)):
                self.reserve(Feature(reserved.features | features), reserved.num_logprobs)
                yield self.signature
        finally:
            self._reserved = reserved
            self._summarise()

    @property
    def signature(self) -> tuple[Feature, int]:
        """What decides the launchers' work: a key for captured graphs."""
        return self.features, self.num_logprobs

    def _write(self, first: int, slots: list[_Slot]) -> None:
        span = slice(first, first + len(slots))
        self.floats[:, span] = upload([each.floats for each in slots], self.device, torch.float32).T
        self.ints[:, span] = upload([each.ints for each in slots], self.device).T
        self._tally.subtract(self._needs[span])
        self._needs[span] = [slot.needs for slot in slots]
        self._tally.update(self._needs[span])
        self._summarise()
        for index, slot in enumerate(slots, first):
            if slot.biases and self.biases is not None:
                ids = torch.tensor(list(slot.biases), dtype=torch.int32)
                values = torch.tensor(list(slot.biases.values()), dtype=torch.float32)
                entries = torch.column_stack([ids, values.view(torch.int32)])
                self.biases[index, : len(ids)] = entries

    def _summarise(self) -> None:
        self._tally = +self._tally
        live = [*self._tally, self._reserved]
        self.features = Feature(0)
        for needs in live:
            self.features |= needs.features
        if self.features & (TRUNCATION | EDITS) and backend.uses_triton(self.floats):
            self.features |= Feature.SAMPLING | TRUNCATION
        self.num_logprobs = max(needs.num_logprobs for needs in live)
        self.max_biased = max(needs.num_biased for needs in live)
        self.max_top_k = max(needs.top_k for needs in live)
        self.has_top_p_alone = any(needs.top_p_alone for needs in live)
        self.min_vocab_size = max(needs.vocab_size for needs in live)
        if Feature.BIAS in self.features and self.biases is None:
            shape = (self.num_slots, MAX_BIASED_TOKENS, 3)
            self.biases = torch.empty(shape, dtype=torch.int32, device=self.device)


def _encode(params: SamplingParams, prompt_len: int, eos_token_ids: tuple[int, ...]) -> _Slot:
    if len(eos_token_ids) > MAX_EOS_TOKENS or any(token < 0 for token in eos_token_ids):
        raise ValueError(f"eos_token_ids must be at most {MAX_EOS_TOKENS} ids, none negative")
    logit_bias = params.logit_bias or {}
    biases = {token: (bias, bias) for token, bias in logit_bias.items()}
    if params.min_tokens:
        for token in (*params.stop_token_ids, *eos_token_ids):
            biases[token] = (-math.inf, logit_bias.get(token, 0.0))

    sampled = params.temperature > 0
    top_k = min(max(params.top_k, 0), 2**31 - 1) if sampled else 0
    top_p, min_p = (params.top_p, params.min_p) if sampled else (1.0, 0.0)
    temperature = min(max(params.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE) if sampled else 0
    penalties = [params.repetition_penalty, params.presence_penalty, params.frequency_penalty]
    used = (
        (Feature.SAMPLING, sampled),
        (Feature.TOP_K, top_k > 0),
        (Feature.TOP_P, top_p < 1),
        (Feature.MIN_P, min_p > 0),
        (Feature.BIAS, bool(biases)),
        (Feature.PENALTIES, penalties != [1, 0, 0]),
        (Feature.LOGPROBS, params.logprobs is not None),
    )
    features = sum(feature for feature, is_used in used if is_used)
    needs = _Needs(
        features,
        num_logprobs=params.logprobs or 0,
        num_biased=len(biases),
        vocab_size=max(logit_bias, default=-1) + 1,
        top_k=top_k,
        top_p_alone=top_p < 1 and not top_k,
    )
    key = seed_key(secrets.randbits(64) if params.seed is None else params.seed)
    return _Slot(
        [temperature, top_p, min_p, *penalties],
        [key, top_k, prompt_len + params.min_tokens, len(biases), features, needs.num_logprobs],
        dict(sorted(biases.items())),
        needs,
    )
