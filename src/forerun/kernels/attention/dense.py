"""Attention over keys and values that have been gathered, by the quickest way on this device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.kernels.attention.plan import AttentionKind

# With AVX-512 BF16 but no AMX, as on AMD's CPUs, PyTorch's attention multiplies in MKL, at a
# quarter of the speed of oneDNN's plain products.
_CPU = torch.cpu.get_capabilities()
HAS_QUICKER_PRODUCTS = bool(_CPU.get("avx512_bf16") and not _CPU.get("amx_bf16"))
# Those take more calls, which pay once cells * (rows + CELL_ROWS) reaches MIN_PRODUCT_WORK. A short
# prompt's rows count only up to MAX_ROWS, as it wouldn't repay compiling for its shape.
CELL_ROWS, MAX_ROWS, MIN_PRODUCT_WORK = 8, 88, 24_000
# Rows are taken in blocks of about this many scores, which stay in the CPU's cache.
BLOCK_SCORES = 1 << 20
# Each product lays the keys or values out anew, which fewer rows don't repay.
MIN_BLOCK_ROWS = 256


def takes_products(keys: Tensor, kind: AttentionKind, rows: int, cells: int) -> bool:
    """Whether `ProductAttention` is the better for that many rows per KV head, and cells."""
    return (
        HAS_QUICKER_PRODUCTS
        and keys.is_cpu
        and keys.dtype == torch.bfloat16
        and kind.is_plain
        and not torch.compiler.is_compiling()  # it can't trace their shared memory
        and cells * (min(rows, MAX_ROWS) + CELL_ROWS) >= MIN_PRODUCT_WORK
    )


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, kind: AttentionKind) -> Tensor:
    """[G, KV heads, rows, Dv].

    Args:
        query: [G, KV heads, rows, Dk].
        key, value: [G, KV heads, cells, Dk or Dv].
        bias: [G, 1, rows, cells], 0 or -inf.
    """
    if query.is_cpu and query.dtype.itemsize == 2 and query.shape[2] == 1:
        # In 16 bits, a CPU takes six times as long over a single row as over two.
        return attend(torch.cat([query, query], 2), key, value, bias, kind)[:, :, :1]
    if kind.is_plain:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=kind.scale)
    scores = query @ key.mT * kind.scale
    if kind.softcap is not None:
        scores = torch.tanh(scores / kind.softcap) * kind.softcap
    scores = (scores + bias).to(torch.promote_types(scores.dtype, torch.float32))
    weights = scores.softmax(-1)
    if kind.sinks is not None:
        kv_heads, rows = query.shape[1:3]
        sinks = kind.sinks.view(kv_heads, -1, 1)
        sinks = sinks.repeat_interleave(rows // sinks.shape[1], dim=1)
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return weights.to(value.dtype) @ value


class ProductAttention:
    """`attend` for bfloat16, in matrix products.

    A product adds in float32, but rounds its result, which would move a score of 30 by up to 0.06.
    So a first product only finds each row's best score, and a second gives the distance from it.

    Calls share their working memory, as the page faults of fresh memory would undo the gain.
    """

    def __init__(self) -> None:
        self._memory: dict[str, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, kind: AttentionKind
    ) -> Tensor:
        (requests, heads, num_rows, _), cells = query.shape, key.shape[2]
        keys = self._buffer("keys", *key.shape).copy_(key).flatten(0, 1).mT
        values = self._buffer("values", *value.shape).copy_(value).flatten(0, 1)
        block = max(BLOCK_SCORES // (requests * heads * cells), MIN_BLOCK_ROWS)
        blocks = [(query, bias)]
        if num_rows > block:
            blocks = list(zip(query.split(block, 2), bias.split(block, 2), strict=True))
        outputs = []
        for rows, mask in blocks:
            scores = self._buffer("scores", *rows.shape[:3], cells)
            rows, flat = rows.flatten(0, 1), scores.copy_(mask).flatten(0, 1)
            flat.baddbmm_(rows, keys, alpha=kind.scale)
            torch.sub(mask, scores.amax(-1, keepdim=True), out=scores)
            flat.baddbmm_(rows, keys, alpha=kind.scale)
            outputs.append(torch.bmm(torch.softmax(flat, -1, out=flat), values))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        return joined.view(requests, heads, num_rows, -1)

    def _buffer(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = torch.empty(size, dtype=torch.bfloat16, device="cpu")
        return self._memory[name][:size].view(shape)
