"""A padded batch of examples, and the attention through which a drafter trains on it."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forerun.distill.data import Example
from forerun.host import FeatureLayer
from forerun.kernels.attention import AttentionKind
from forerun.models.attention import CacheKey


class Batch:
    """B examples, padded to L rows.

    An anchor is a row from which drafting starts: the target has seen it, and emitted the next.

    Attributes:
        tokens, positions: [B, L].
        is_anchor: [B, L] bool, from the prompt's last row on.
    """

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self._examples, self._device = examples, device
        self.lengths = torch.tensor([[len(example.tokens)] for example in examples], device=device)
        prompt_lens = torch.tensor([[example.prompt_len] for example in examples], device=device)
        # Few distinct shapes, as the CPU's kernels are compiled for each.
        self._width = -(-int(self.lengths.max()) // 16) * 16
        self.tokens = self._pad([example.tokens for example in examples])
        self.positions = torch.arange(self._width, device=device).expand_as(self.tokens)
        self.is_anchor = (self.positions >= prompt_lens - 1) & (self.positions < self.lengths - 1)

    def states(self, feature: FeatureLayer) -> Tensor:
        """[B, L, hidden size]."""
        return self._pad([example.states[feature] for example in self._examples])

    def features(self, layers: Sequence[FeatureLayer]) -> Tensor:
        """[B, L, features], those layers' states joined."""
        return torch.cat([self.states(layer) for layer in layers], dim=2)

    def sample_anchors(self, count: int) -> Tensor:
        """[B, A] rows, at random. An example with fewer anchors is filled with other rows."""
        noise = torch.rand(self.tokens.shape, device=self._device)
        return (noise + self.is_anchor).topk(min(count, self._width)).indices

    def at(self, values: Tensor, rows: Tensor) -> Tensor:
        """`values` [B, L, ...] at `rows` [B, ...]. Rows past the end read the last."""
        examples = torch.arange(len(rows), device=self._device).view(-1, *[1] * (rows.ndim - 1))
        return values[examples, rows.clamp(max=self._width - 1)]

    def has_label(self, anchors: Tensor, ahead: Tensor | int) -> Tensor:
        """Whether `anchors` [B, ...] are real, and the target's state `ahead` of them is known."""
        lengths = self.lengths.view(-1, *[1] * (anchors.ndim - 1))
        return self.at(self.is_anchor, anchors) & (anchors + ahead < lengths)

    def _pad(self, rows: list[Tensor]) -> Tensor:
        filler = rows[0].new_zeros(self._width, *rows[0].shape[1:])
        return pad_sequence([*rows, filler], batch_first=True)[:-1].to(self._device)


class BatchAttention:
    """Stands in for the KV cache, so that one pass trains many drafting steps at once.

    A pass over all rows is causal, and becomes the context. Once `anchors` [B, A] is set, a pass
    has rows for each anchor, which go on from it: they see the context up to it, and its own rows.
    """

    def __init__(self, batch: Batch) -> None:
        self.anchors: Tensor | None = None
        self._batch = batch
        self._stored: dict[CacheKey, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def store(self, cache: CacheKey, keys: Tensor, values: Tensor) -> None:
        self._stored[cache].append((self._heads_first(keys), self._heads_first(values)))

    def attend(
        self, cache: CacheKey, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
    ) -> Tensor:
        self.store(cache, keys, values)
        passes = self._stored[cache]
        query = self._heads_first(queries)
        key, value = (torch.cat(parts, dim=2) for parts in zip(*passes, strict=True))
        if kind.sinks is not None:
            raise ValueError("distillation can't train attention sinks")
        is_plain = self.anchors is None and kind.window is None and kind.softcap is None
        mask = None if is_plain else self._visible(query.shape[2], len(passes) - 1, kind)[:, None]
        if kind.softcap is None:
            attended = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_plain, scale=kind.scale, enable_gqa=True
            )
        else:
            assert mask is not None
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
            scores = (query @ key.mT).float() * kind.scale
            scores = torch.tanh(scores / kind.softcap) * kind.softcap
            attended = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value
        return attended.transpose(1, 2).flatten(0, 1)

    def _visible(self, num_rows: int, num_passes: int, kind: AttentionKind) -> Tensor:
        """[B, rows, keys] bool, for the last of `num_passes` that follow the context's."""
        context = self._batch.positions[:, None]
        if self.anchors is None:
            behind = context.mT - context
            visible = behind >= 0
        else:
            rows_each = num_rows // self.anchors.shape[1]
            keys = torch.arange(num_passes * num_rows, device=context.device)
            owners = keys % num_rows // rows_each
            ahead = 1 + keys // num_rows * rows_each + keys % rows_each
            anchors = self.anchors[:, owners, None]
            positions = anchors + ahead[:, None]
            behind = positions[:, -num_rows:] - torch.cat([context, positions.mT], dim=2)
            own = (owners[-num_rows:, None] == owners).expand(len(context), -1, -1)
            visible = torch.cat([context <= anchors[:, -num_rows:], own], dim=2)
            if kind.causal:
                visible &= behind >= 0
        return visible if kind.window is None else visible & (behind < kind.window)

    def _heads_first(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(self._batch.tokens), -1)).transpose(1, 2)
