"""Drawing a chain of drafts, one position at a time."""

import torch
from torch import Tensor

from forerun.config import DecodingConfig
from forerun.host import Drafts, SpecMetadata
from forerun.kernels.caching import cached_property
from forerun.kernels.tree import top_tokens
from forerun.kernels.verify import DraftVocab, sample_drafts
from forerun.workers.step import Accepted

# Whether a token is the target's argmax is far more certain than whether the target would sample
# it, so the drafts of a greedy request are scored at this temperature.
MIN_SCORING_TEMPERATURE = 0.6


class ChainBuilder:
    """Collects a step's drafts, with what their verification and scheduling need.

    Attributes:
        positions: [1 + draft_len, B], of each request's newest token and then of its drafts.
    """

    def __init__(
        self,
        config: DecodingConfig,
        accepted: Accepted,
        step: SpecMetadata,
        vocab: DraftVocab | None = None,
    ) -> None:
        self._config, self._step, self._vocab = config, step, vocab
        depths = torch.arange(step.draft_len + 1, device=step.slots.device)
        self.positions = accepted.ends + depths[:, None]
        self._tokens: list[Tensor] = []
        self._logits: list[Tensor] = []
        self._confidences: list[Tensor] = []

    def draw(self, logits: Tensor, confidence: Tensor | None = None, score: bool = True) -> Tensor:
        """Draws each request's next draft from `logits` [B, draft vocabulary], and returns it.

        Args:
            confidence: [B], the chance of its acceptance. By default, the largest probability,
                and not the drawn token's: that would bias a schedule under rejection sampling.
            score: False leaves that to `drafts`, for a drafter that scores a whole chain at once.
        """
        depth, step = len(self._tokens), self._step
        tokens = sample_drafts(
            logits,
            step.requests.sampling,
            self.positions[depth + 1],
            self._config.method,
            slots=step.slots,
            draft_vocab=self._vocab,
            depth=depth,
        ).long()
        if score and confidence is None and self._config.adaptive_draft_len:
            confidence = top_tokens(logits, self._temperatures, 1)[1][:, 0]
        if confidence is not None:
            self._confidences.append(confidence)
        if self._config.method != "match":
            self._logits.append(logits)
        self._tokens.append(tokens)
        return tokens

    @cached_property
    def _temperatures(self) -> Tensor:
        """[B], at which draft probabilities best predict acceptance."""
        own = self._step.requests.sampling.temperature[self._step.slots]
        return own.clamp(min=MIN_SCORING_TEMPERATURE)

    def drafts(self, confidences: Tensor | None = None) -> Drafts | None:
        """The chain so far. `confidences` [B, its length] replace those of `draw`."""
        if not self._tokens:
            return None
        if confidences is None and self._confidences:
            confidences = torch.stack(self._confidences, 1)
        return Drafts.chain(
            torch.stack(self._tokens, 1),
            confidences,
            torch.stack(self._logits, 1) if self._logits else None,
        )
