"""Per-request state on the device, indexed by slot."""

import secrets
from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.config import SamplingParams
from forerun.host.parallel.ranks import Ranks
from forerun.host.protocols import WorkerNeeds
from forerun.kernels.devices import check_device
from forerun.kernels.step import DraftTensors
from forerun.kernels.verify import SamplingBatch, TokenCounts


class RequestTable:
    """All that workers remember about requests. The host decides which request has which slot.

    No tensor here ever moves, so a captured graph can keep using them.

    Attributes:
        ranks: If set, each of them commits the first one's tokens and drafts.
        padding_slot: One more slot, for the entries that only fill a batch.
        tokens: [slots, max_seq_len + 1], each prompt and then its output. Since a prompt is here
            whole, a drafter finds the token that follows an unfinished chunk. The last column
            takes unwanted writes.
        draft_tokens, draft_parents, draft_survival: [slots, max drafts], the `waiting_drafts`.
        shared_cells: [slots], the cells that came from a prefix cache, and must not be written.
        length_limits: [slots], how long `max_tokens` lets each sequence become.
        thinking: [slots] bool, whether a request is inside a thinking phase.
        buffers: Every slot-indexed tensor, by name.
        counts: The history for penalties; None until a request has one.
    """

    def __init__(
        self,
        needs: WorkerNeeds,
        num_slots: int,
        max_seq_len: int,
        vocab_size: int,
        device: torch.device | str,
        ranks: Ranks | None = None,
    ) -> None:
        check_device(torch.device(device))
        if max(needs.thinking_tokens or [0]) >= vocab_size:
            raise ValueError(
                f"the thinking-phase tokens {needs.thinking_tokens} lie outside the vocabulary of "
                f"{vocab_size}: set begin_thinking_phase_token and end_thinking_phase_token"
            )
        self.needs, self.ranks = needs, ranks
        self.padding_slot = num_slots
        self.max_seq_len = max_seq_len
        self.vocab_size = vocab_size
        self.device = torch.device(device)
        self.buffers: dict[str, Tensor] = {}
        self._penalised_slots: set[int] = set()
        self._counts: TokenCounts | None = None

        self.sampling = SamplingBatch(num_slots + 1, self.device)
        self.tokens = self.buffer("tokens", (max_seq_len + 1,), torch.long)
        self.draft_tokens = self.buffer("draft_tokens", (needs.max_drafts,), torch.long).fill_(-1)
        self.draft_parents = self.buffer("draft_parents", (needs.max_drafts,), torch.long)
        self.draft_survival = self.buffer("draft_survival", (needs.max_drafts,), torch.float32)
        self.waiting_drafts = DraftTensors(
            self.draft_tokens, self.draft_parents, self.draft_survival
        )
        self.shared_cells = self.buffer("shared_cells", (), torch.long)
        self.length_limits = self.buffer("length_limits", (), torch.long)
        self.thinking = self.buffer("thinking", (), torch.bool)

    @property
    def counts(self) -> TokenCounts | None:
        return self._counts if self._penalised_slots else None

    @property
    def draft_logits(self) -> Tensor | None:
        """[slots, max drafts, draft vocabulary], once a worker has sampled its drafts."""
        return self.buffers.get("draft_logits")

    def buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A [slots, *shape] tensor of that name, made of zeros when it is first asked for.

        This is where a worker keeps state of its own. A new request inherits its slot's values.
        """
        if name not in self.buffers:
            size = (self.padding_slot + 1, *shape)
            # Later steps write to it, whichever mode they run in.
            with torch.inference_mode(False):
                self.buffers[name] = torch.zeros(size, dtype=dtype, device=self.device)
        return self.buffers[name]

    def admit(
        self,
        slot: int,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        eos_token_ids: Sequence[int] = (),
        output: Sequence[int] = (),
        cached: int = 0,
    ) -> None:
        """Gives a slot to a request, which the host then prefills from position `cached`.

        Args:
            eos_token_ids: The model's own stop tokens, which `min_tokens` holds back.
            output: What a preempted request had generated. It is prefilled with the prompt.
            cached: How many cells, of the target and of the drafter, come from a prefix cache.
        """
        if not 0 <= slot < self.padding_slot:
            raise ValueError(f"slot {slot} is outside 0..{self.padding_slot - 1}")
        tokens = [*prompt, *output]
        self.check(tokens, params)
        params = self.seeded(params)
        self.tokens[slot, : len(tokens)] = torch.tensor(tokens)
        self.shared_cells[slot] = cached
        longest = self.max_seq_len
        self.length_limits[slot] = len(prompt) + min(params.max_tokens or longest, longest)
        self.draft_tokens[slot] = -1
        self.draft_survival[slot] = 0
        stops = () if params.ignore_eos else eos_token_ids
        self.sampling.set(slot, params, prompt_len=len(prompt), eos_token_ids=stops)
        if markers := self.needs.thinking_tokens:
            latest = next((token for token in reversed(tokens) if token in markers), None)
            self.thinking[slot] = latest == markers[0]
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            if self._counts is None:
                self._counts = TokenCounts(self.padding_slot + 1, self.vocab_size, self.device)
            self._counts.reset(slot, prompt, output)
            self._penalised_slots.add(slot)

    def release(self, slot: int) -> None:
        """Takes a slot back, so that later steps don't pay for its request's options."""
        self.sampling.clear(slot)
        self._penalised_slots.discard(slot)

    def seeded(self, params: SamplingParams) -> SamplingParams:
        """`params`, with a fresh seed if it has none. Every rank gets the same."""
        if params.seed is not None:
            return params
        seed = secrets.randbits(63)
        return params.model_copy(
            update={"seed": self.ranks.broadcast(seed) if self.ranks else seed}
        )

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raises ValueError for a request that `admit` would refuse."""
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) >= self.max_seq_len:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for output within "
                f"max_seq_len={self.max_seq_len}"
            )
        if params.n != 1:
            raise ValueError("n is the host's job: admit each sample as a request with n=1")
        if params.bad_words:
            raise ValueError(
                "bad_words is the host's job: ban them through the step's bitmask or logit_bias, "
                "and admit the request without them"
            )
        for name, ids in [
            ("the prompt", prompt),
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias or ()),
        ]:
            for token in ids:
                if not 0 <= token < self.vocab_size:
                    raise ValueError(
                        f"{name} has token id {token}, outside the vocabulary of {self.vocab_size}"
                    )
