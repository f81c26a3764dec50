"""Layer norm and rotary positions for q and k, read where a joined matmul left them.

`query` and `key` are [batch, tokens, heads, head size] views, and `key` may have fewer heads. Each
norm spans all of its heads, and is left out if its weight is None. Adjacent columns form a pair.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, jit, launch, power_of_two_above, tl

BASE = 10000.0
MAX_WIDTH = 16384  # A row must fit in one program's registers.
COLUMNS_PER_WARP = 512


def rotary_table(tokens: int, head_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The cosines and the sines of each token's angles: float32 [tokens, head size / 2]."""
    columns = torch.arange(0, head_size, 2, dtype=torch.float32, device=device)
    positions = torch.arange(tokens, dtype=torch.float32, device=device)
    angles = positions[:, None] * (columns * (-math.log(BASE) / head_size)).exp()
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, None], sin[:, None]  # Being float32, they widen the arithmetic.
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    return pairs.flatten(-2).to(x.dtype)


def _reference(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor | None,
    query_bias: Tensor | None,
    query_eps: float,
    key_weight: Tensor | None,
    key_bias: Tensor | None,
    key_eps: float,
) -> tuple[Tensor, Tensor]:
    def prepare(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        if weight is not None:
            x = functional.layer_norm(x.flatten(2), weight.shape, weight, bias, eps).view(x.shape)
        return rotate(x, cos, sin)

    return (
        prepare(query, query_weight, query_bias, query_eps),
        prepare(key, key_weight, key_bias, key_eps),
    )


def _row_pitch(x: Tensor) -> int:
    return x.stride(1) if x.shape[1] > 1 else x.stride(0)


def _is_readable(x: Tensor, *vectors: Tensor | None) -> bool:
    batch, tokens, heads, head_size = x.shape
    return (
        heads * head_size <= min(_row_pitch(x), MAX_WIDTH)
        and x.stride(3) == 1
        and (heads == 1 or x.stride(2) == head_size)
        and (batch == 1 or x.stride(0) == tokens * _row_pitch(x))
        and all(
            vector.shape == (heads * head_size,) and vector.is_contiguous()
            for vector in vectors
            if vector is not None
        )
    )


def _supports(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *norms: Any) -> bool:
    batch, tokens, _, head_size = query.shape
    return (
        query.dtype in FLOAT_DTYPES
        and key.dtype == query.dtype
        and key.shape == (batch, tokens, key.shape[2], head_size)
        and cos.shape == sin.shape == (tokens, head_size / 2)
        and all(table.dtype == torch.float32 and table.is_contiguous() for table in (cos, sin))
        and _is_readable(query, *norms[:2])
        and _is_readable(key, *norms[3:5])
    )


@jit
def _norm_and_rotate_row(
    row_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(row_ptr + column, inside, 0.0).to(tl.float32)
    pair = tl.arange(0, BLOCK // 2) % PAIRS
    cos = tl.load(cos_ptr + pair)
    sin = tl.load(sin_ptr + pair)
    if weight_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
        if bias_ptr is not None:
            x += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    first, second = tl.split(tl.reshape(x, (BLOCK // 2, 2)))
    out = tl.reshape(tl.join(first * cos - second * sin, first * sin + second * cos), (BLOCK,))
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), inside)


@jit(do_not_specialize=["tokens"])
def _norm_rotary_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    query_out_ptr: tl.tensor,
    key_out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    query_bias_ptr: tl.tensor,
    query_eps: float,
    key_weight_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    key_eps: float,
    tokens: int,
    query_pitch: int,
    key_pitch: int,
    query_out_pitch: int,
    key_out_pitch: int,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    angles = tl.program_id(0) % tokens * PAIRS
    if tl.program_id(1) == 0:
        _norm_and_rotate_row(
            query_ptr + row * query_pitch,
            query_out_ptr + row * query_out_pitch,
            cos_ptr + angles,
            sin_ptr + angles,
            query_weight_ptr,
            query_bias_ptr,
            query_eps,
            QUERY_WIDTH,
            PAIRS,
            BLOCK,
        )
    else:
        _norm_and_rotate_row(
            key_ptr + row * key_pitch,
            key_out_ptr + row * key_out_pitch,
            cos_ptr + angles,
            sin_ptr + angles,
            key_weight_ptr,
            key_bias_ptr,
            key_eps,
            KEY_WIDTH,
            PAIRS,
            BLOCK,
        )


def _empty_result(x: Tensor, keep_pitch: bool) -> Tensor:
    batch, tokens, heads, head_size = x.shape
    width = heads * head_size
    rows = x.new_empty(batch, tokens, _row_pitch(x) if keep_pitch else width)
    return rows[..., :width].unflatten(-1, (heads, head_size))


def _launch(query: Tensor, key: Tensor, *tables_and_norms: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, head_size = query.shape
    # The attention kernel wants one layout for q, k and v. With their inputs' pitch, the results
    # match v where it lies, so v is never copied. Grouped heads are copied anyway, without gaps.
    results = [_empty_result(x, keep_pitch=query.shape == key.shape) for x in (query, key)]
    block = power_of_two_above(max(heads, key.shape[2]) * head_size)
    launch(
        _norm_rotary_program,
        (batch * tokens, 2),
        *(query, key, *results, *tables_and_norms),
        tokens,
        *map(_row_pitch, (query, key, *results)),
        QUERY_WIDTH=heads * head_size,
        KEY_WIDTH=key.shape[2] * head_size,
        PAIRS=head_size // 2,
        BLOCK=block,
        num_warps=min(max(block // COLUMNS_PER_WARP, 1), 16),
    )
    return results[0], results[1]


norm_rotary = Kernel("norm_rotary", _reference, _supports, _launch)
