"""A tiny target and drafters for it, in float64.

The next token follows mostly from the last, which the drafters know, and partly from attention.
So their runs reach zero, partial and full acceptance.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forerun.drafters import (
    BlockShape,
    DSparkDrafter,
    MarkovHead,
    MTPDrafter,
    MTPModule,
    Vocabulary,
)
from forerun.host import FeatureLayer, RowLayout

VOCAB_SIZE = 12
WIDTH = 16
DEPTH = 2
MAX_SEQ_LEN = 64


class ToyAttention:
    """`AttentionMetadata` over `caches` [layers, slots, cells, 2 * width], target first."""

    spec_dec_fields = ("layout",)

    def __init__(self, caches: Tensor, layout: RowLayout, depth: int = DEPTH) -> None:
        self.caches, self.layout, self.depth = caches, layout, depth

    def store(self, cache: int, rows: Tensor) -> None:
        layout = self.layout
        cells = layout.cells.where(layout.is_real, -1)
        self.caches[cache, layout.slots[layout.requests], cells, : rows.shape[1]] = rows

    def attend(
        self, cache: int, queries: Tensor, causal: bool, window: int | None = None
    ) -> Tensor:
        """`queries` and the result are [T, width], or [T, heads, head size]. It doesn't scale."""
        layout, heads = self.layout, queries.view(len(queries), 1, -1, queries.shape[-1])
        cells = self.caches[cache, layout.slots[layout.requests], :, : 2 * queries[0].numel()]
        rows = torch.arange(len(queries), device=queries.device)
        visible = layout.visible(rows, cells.shape[1], window, causal)[..., None, None]
        keys, values = cells.unflatten(2, (-1, heads.shape[3])).where(visible, 0).chunk(2, dim=2)
        weights = (keys * heads).sum(3, keepdim=True).masked_fill(~visible, -torch.inf).softmax(1)
        return (weights * values).sum(1).view(queries.shape)

    def commit_path(self, layout: RowLayout, path: Tensor) -> None:
        slots, starts = layout.slots[:, None], layout.starts[:, None]
        targets = (starts + torch.arange(path.shape[1], device=path.device)).where(path >= 0, -1)
        self.caches[: self.depth, slots, targets] = self.caches[: self.depth, slots, starts + path]


class ToyLayer(nn.Module):
    """One attention head with a residual. As a `DecoderLayer`, its caches follow the target's."""

    def __init__(self, causal: bool = True) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.causal = causal

    def store_context(
        self, context: Tensor, positions: Tensor, attn_metadata: ToyAttention, cache: int
    ) -> None:
        attn_metadata.store(DEPTH + cache, self.key_value(context) * positions[:, None].cos())

    def forward(
        self, hidden: Tensor, positions: Tensor, attn_metadata: ToyAttention, cache: int
    ) -> Tensor:
        self.store_context(hidden, positions, attn_metadata, cache)
        return hidden + attn_metadata.attend(DEPTH + cache, self.query(hidden), self.causal)


class ToyModel(nn.Module):
    vocab_size, cache_width = VOCAB_SIZE, 2 * WIDTH

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.device = torch.device(device)
        self.embedding = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.layers = nn.ModuleList(ToyLayer() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        self._randomise(self)
        self.embedding.weight *= WIDTH**0.5
        self.head.weight *= 3
        self.vocabulary = Vocabulary(self.embedding, lambda hidden: self.head(hidden).float())

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: ToyAttention
    ) -> dict[FeatureLayer, Tensor]:
        states: dict[FeatureLayer, Tensor] = {-1: self.embedding(tokens)}
        for index, layer in enumerate(self.layers):
            states[index] = layer(states[index - 1], positions, attention, index - DEPTH)
        return states | {"final": F.rms_norm(states[DEPTH - 1], (WIDTH,))}

    def mtp_drafter(self, num_layers: int = 1) -> MTPDrafter:
        layers = [MTPModule(ToyLayer(), WIDTH) for _ in range(num_layers)]
        drafter = self._randomise(MTPDrafter(layers, self.vocabulary, MAX_SEQ_LEN))
        for layer in layers:
            layer.eh_proj.weight *= 0.2
            layer.eh_proj.weight[:, :WIDTH] += torch.eye(WIDTH, device=self.device)
        return drafter

    def dspark_drafter(self, block_size: int = 4) -> DSparkDrafter:
        markov: Any = MarkovHead("vanilla", WIDTH, WIDTH, VOCAB_SIZE, VOCAB_SIZE)
        drafter = DSparkDrafter(
            [ToyLayer(causal=False)],
            self.vocabulary,
            BlockShape(block_size, mask_token_id=0),
            hidden_size=WIDTH,
            feature_layers=(0, "final"),
            max_positions=MAX_SEQ_LEN,
            markov_head=markov,
            confidence_inputs=2 * WIDTH,
        )
        self._randomise(drafter).norm.weight *= 0.2
        markov.markov_w1.weight.copy_(self.embedding.weight)
        markov.markov_w2.weight.copy_(self.head.weight)
        return drafter

    def _randomise(self, module: nn.Module) -> Any:
        generator = torch.Generator().manual_seed(0)
        for name, weight in (
            module.to(self.device, torch.float64).requires_grad_(False).named_parameters()
        ):
            if "norm" not in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * WIDTH**-0.5)
        return module
