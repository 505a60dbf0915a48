"""The layer kernels in Triton. They compute in float32, and round once."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.kernels.arguments import strided

MAX_ROW_SIZE = 32_768
_ELEMENTS_PER_WARP = 512
_TILE_HEADS = tl.constexpr(4)
_TILE_ELEMENTS = tl.constexpr(1024)


def rms_norm(rows: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor:
    num_rows, size = rows.shape
    if size > MAX_ROW_SIZE:
        raise ValueError(f"Triton's norm takes rows of up to {MAX_ROW_SIZE}, got {size}")
    out = rows.new_empty(num_rows, size)
    width = triton.next_power_of_2(size)
    rms_norm_kernel[num_rows,](
        **strided(rows=rows, residual=residual),
        weight=weight.contiguous(),
        out=out,
        eps=eps,
        SIZE=size,
        WIDTH=width,
        num_warps=min(max(width // _ELEMENTS_PER_WARP, 1), 16),
    )
    return out


def rotate_heads(
    heads: Tensor,
    num_queries: int,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
) -> Tensor:
    num_rows, num_heads, size = heads.shape
    out = heads.new_empty(num_rows, num_heads, size)
    query_weight, key_weight, eps = None, None, 0.0
    if norms is not None:
        query_weight, key_weight, eps = norms[0].contiguous(), norms[1].contiguous(), norms[2]
    rotate_heads_kernel[num_rows, triton.cdiv(num_heads, _TILE_HEADS.value)](
        **strided(heads=heads, cos=cos, sin=sin),
        query_weight=query_weight,
        key_weight=key_weight,
        out=out,
        eps=eps,
        HEADS=num_heads,
        QUERY_HEADS=num_queries,
        HALF=size // 2,
        WIDTH=triton.next_power_of_2(size // 2),
        num_warps=1,
    )
    return out


def gated_silu(rows: Tensor) -> Tensor:
    num_rows, size = len(rows), rows.shape[1] // 2
    out = rows.new_empty(num_rows, size)
    gated_silu_kernel[num_rows, triton.cdiv(size, _TILE_ELEMENTS.value)](
        **strided(rows=rows), out=out, SIZE=size
    )
    return out


@triton.jit
def rms_norm_kernel(
    rows: tl.tensor,
    rows_strides: tl.tuple,
    residual: tl.tensor,
    residual_strides: tl.tuple,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program normalises one row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = columns < SIZE
    rows += row * rows_strides[0] + columns * rows_strides[1]
    values = tl.load(rows, inside, 0).to(tl.float32)
    scales = tl.load(weight + columns, inside, 0).to(tl.float32)
    if residual is not None:
        residual += row * residual_strides[0] + columns * residual_strides[1]
        total = (values + tl.load(residual, inside, 0).to(tl.float32)).to(rows.dtype.element_ty)
        tl.store(rows, total, inside)
        values = total.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * scales
    tl.store(out + row * SIZE + columns, values, inside)


@triton.jit
def rotate_heads_kernel(
    heads: tl.tensor,
    heads_strides: tl.tuple,
    cos: tl.tensor,
    cos_strides: tl.tuple,
    sin: tl.tensor,
    sin_strides: tl.tuple,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program rotates a few heads of one row, each held as two halves."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * _TILE_HEADS + tl.arange(0, _TILE_HEADS)[:, None]
    pair = tl.arange(0, WIDTH)[None, :]
    is_pair = pair < HALF
    inside = is_pair & (head < HEADS)
    heads += row * heads_strides[0] + head * heads_strides[1] + pair * heads_strides[2]
    first = tl.load(heads, inside, 0).to(tl.float32)
    second = tl.load(heads + HALF * heads_strides[2], inside, 0).to(tl.float32)
    cosine = tl.load(cos + row * cos_strides[0] + pair * cos_strides[1], is_pair).to(tl.float32)
    sine = tl.load(sin + row * sin_strides[0] + pair * sin_strides[1], is_pair).to(tl.float32)
    if query_weight is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        scale = tl.rsqrt(squares / (2 * HALF) + eps)
        is_query = head < QUERY_HEADS
        first *= scale * _weights(query_weight, key_weight, is_query, pair, is_pair)
        second *= scale * _weights(query_weight, key_weight, is_query, HALF + pair, is_pair)
    out += (row * HEADS + head) * (2 * HALF) + pair
    tl.store(out, first * cosine - second * sine, inside)
    tl.store(out + HALF, second * cosine + first * sine, inside)


@triton.jit
def _weights(
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    is_query: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    for_queries = tl.load(query_weight + columns, inside, 0).to(tl.float32)
    return tl.where(is_query, for_queries, tl.load(key_weight + columns, inside, 0).to(tl.float32))


@triton.jit
def gated_silu_kernel(
    rows: tl.tensor, rows_strides: tl.tuple, out: tl.tensor, SIZE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _TILE_ELEMENTS + tl.arange(0, _TILE_ELEMENTS)
    inside = columns < SIZE
    rows += row * rows_strides[0] + columns * rows_strides[1]
    gate = tl.load(rows, inside, 0).to(tl.float32)
    up = tl.load(rows + SIZE * rows_strides[1], inside, 0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gate * tl.sigmoid(gate) * up, inside)
