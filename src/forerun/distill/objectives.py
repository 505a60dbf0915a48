"""What each kind of drafter learns: to predict the target's next states and distributions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.distill.batch import Batch, BatchAttention
from forerun.drafters import DSparkDrafter, Eagle3Drafter, MTPDrafter
from forerun.models.causal_lm import CausalLM
from forerun.models.support import Probe

# Both distributions are sharpened, as acceptance is decided among the likeliest tokens.
TEMPERATURE = 0.7
REGRESSION_WEIGHT = 2.0
COMMON_COLUMNS = 3072
BATCH_COLUMNS = 4608

MTP_UNROLLED_STEPS = 3
MTP_ANCHORS = 40
# A prompt's rows go through the layer anyway, and the target has labelled them too.
MTP_PROMPT_WEIGHT = 0.4
DSPARK_ANCHORS = 40
DSPARK_DECAY = 4.0


class LogitTransform(NamedTuple):
    """What a target does to its head's output: multiplies it, and then may cap it softly."""

    scale: float
    cap: float | None

    @classmethod
    @torch.inference_mode()
    def of(cls, target: CausalLM) -> Self:
        """Found by running the model, as each family has its own keys and their own meanings."""
        small, row = 2**-16, torch.zeros(1, dtype=torch.long, device=target.device)

        def known(head: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return torch.full_like(output, small, dtype=torch.float64).index_fill(-1, row, math.inf)

        attention: Any = Probe()
        with target.model.get_output_embeddings().register_forward_hook(known):
            cap, scaled = target(row, row, attention, row)[1][0, :2].tolist()
        return cls(float(f"{scaled / small:.6g}"), cap if math.isfinite(cap) else None)


class Teacher:
    """Scores a drafter's states against the target's, over a part of the vocabulary.

    The part is the commonest tokens, the batch's own, and others at random.

    Args:
        head: The target's weight [draft vocabulary, hidden size], and its bias if it has one.
        token_ids, frequency_order: [draft vocabulary], each row's token, and how many are commoner.
    """

    def __init__(
        self,
        batch: Batch,
        head: Sequence[Tensor],
        transform: LogitTransform,
        token_ids: Tensor,
        frequency_order: Tensor,
    ) -> None:
        wanted = (frequency_order < COMMON_COLUMNS) | torch.isin(token_ids, batch.tokens)
        priority = wanted + torch.rand(len(frequency_order), device=frequency_order.device)
        columns = priority.topk(min(BATCH_COLUMNS, len(frequency_order))).indices
        self._head = [part[columns] / (TEMPERATURE / transform.scale) for part in head]
        self._cap = transform.cap and transform.cap / TEMPERATURE
        self._batch = batch
        self.states = batch.states("final")

    def loss(self, predicted: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted mean of the cross-entropy and of a regression on the state.

        Args:
            predicted: [B, ..., hidden size], the drafter's guess at the target's state at `rows`.
            rows, weights: [B, ...]. Rows of weight 0 cost nothing.

        Returns:
            A loss with the right gradient but no meaningful value, and [B, ...] bool: whether
            the two agree on the best token.
        """
        used = weights > 0
        predicted, wanted = predicted[used], self._batch.at(self.states, rows)[used]
        weights = (weights[used] / weights.sum())[:, None]
        with torch.no_grad():
            # The gradient of soft cross-entropy is q - p, which saves several passes.
            logits, teacher_logits = (F.linear(one, *self._head) for one in (predicted, wanted))
            agrees = torch.zeros_like(used)
            agrees[used] = logits.max(-1).indices == teacher_logits.max(-1).indices
            if cap := self._cap:
                logits, teacher_logits = ((x / cap).tanh_() * cap for x in (logits, teacher_logits))
            errors = logits.softmax(-1).sub_(teacher_logits.softmax(-1))
            gradient = (errors * (1 - (logits / cap).square()) if cap else errors) @ self._head[0]
        wanted = wanted.float()
        scale = wanted.square().mean(-1, keepdim=True).sqrt()
        distance = F.smooth_l1_loss(predicted / scale, wanted / scale, reduction="none")
        per_value = predicted * gradient + distance * (REGRESSION_WEIGHT / wanted.shape[1])
        return (per_value * weights).sum(), agrees


def mtp_loss(drafter: MTPDrafter, batch: Batch, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """Trains each module on all rows, and the first also on its own output, as Eagle feeds it.

    Returns:
        The loss, and [2]: how many first drafts agree with the target, out of how many.
    """
    modules = [partial(drafter, module=module) for module in range(len(drafter.layers))]
    return _chain_loss(modules, teacher.states.float(), batch, teacher, MTP_PROMPT_WEIGHT)


def eagle3_loss(drafter: Eagle3Drafter, batch: Batch, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """As `mtp_loss`, for a drafter with `norm_output`, whose states the target's head reads."""
    features = batch.features(drafter.wiring.feature_layers).float()
    return _chain_loss([drafter], drafter.project(features), batch, teacher)


def _chain_loss(
    modules: Sequence[Callable[..., Tensor]],
    states: Tensor,
    batch: Batch,
    teacher: Teacher,
    prompt_weight: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The first of `modules` takes `states` [B, L, hidden size], and each other the last's."""
    attention = BatchAttention(batch)

    def run(hidden: Tensor, rows: Tensor, ahead: int, module: int, position: int) -> Tensor:
        tokens = batch.at(batch.tokens, rows + ahead).flatten()
        positions = (rows + position).flatten()
        return modules[module](tokens, hidden.flatten(0, 1), positions, attention).view_as(hidden)

    rows, outputs, losses, agreements = batch.positions, [states], [], []
    for module in range(len(modules)):
        outputs.append(run(outputs[-1], rows, module + 1, module, 0))
        labelled = batch.has_label(rows, module + 1)
        in_prompt = ~batch.is_anchor & (rows + module + 1 < batch.lengths)
        weights = labelled + in_prompt * prompt_weight
        loss, agrees = teacher.loss(outputs[-1], rows + module + 1, weights)
        losses.append(loss)
        agreements.append(torch.stack([(agrees & labelled).sum(), labelled.sum()]))

    attention.anchors = anchors = batch.sample_anchors(MTP_ANCHORS)
    hidden = batch.at(outputs[1], anchors)
    for step in range(1, MTP_UNROLLED_STEPS + 1):
        hidden = run(hidden, anchors, step + 1, 0, step)
        labelled = batch.has_label(anchors, step + 1)
        # These rows are few, so at full weight their noise would drown the first step's signal.
        losses.append(
            teacher.loss(hidden, anchors + step + 1, labelled.float())[0] * 0.45 * 0.8**step
        )
    return torch.stack(losses).sum(), agreements[0]


def dspark_loss(drafter: DSparkDrafter, batch: Batch, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """Trains the block, the Markov head and the confidence head together. Returns as `mtp_loss`."""
    assert drafter.markov_head is not None
    attention = BatchAttention(batch)
    features = batch.features(drafter.feature_layers)
    context = drafter.store_context(features.flatten(0, 1), batch.positions.flatten(), attention)

    attention.anchors = anchors = batch.sample_anchors(DSPARK_ANCHORS)
    ahead = torch.arange(1, drafter.block.size + 1, device=anchors.device)
    rows = anchors[..., None] + ahead
    previous = batch.at(batch.tokens, rows)
    newest_context = batch.at(context.view(*batch.tokens.shape, -1), anchors).flatten(0, 1)
    block = drafter(previous[..., 0].flatten(), newest_context, rows.flatten(), attention)
    block = block.unflatten(0, anchors.shape)

    steps, state = [], drafter.first_state(block[:, :, 0])
    for tokens, hidden in zip(previous.unbind(2), block.unbind(2), strict=True):
        steps.append(drafter.condition(tokens, hidden, state))
        state = steps[-1].state
    markov = torch.stack([step.features for step in steps], dim=2)  # type: ignore[misc]
    confidence = drafter.confidence_logits(block, steps)
    predicted = block + drafter.markov_head.markov_w2(markov)
    labelled = batch.has_label(anchors[..., None], ahead)
    loss, agrees = teacher.loss(predicted, rows, labelled * torch.exp(-(ahead - 1) / DSPARK_DECAY))

    # Confidence is conditional on the earlier drafts having been accepted.
    reached = F.pad(agrees[..., :-1], (1, 0), value=True).cumprod(2) * labelled
    surprise = F.binary_cross_entropy_with_logits(confidence, agrees.float(), reduction="none")
    loss = loss + 0.3 * (surprise * reached).sum() / reached.sum().clamp(min=1)
    return loss, torch.stack([agrees[..., 0].sum(), labelled[..., 0].sum()])
