"""Rotary positions as Llama has them: column j of a head pairs with column j + head size / 2.

`query` and `key` are [batch, tokens, heads, head size] views, and `key` may have fewer heads.
`cos` and `sin` are [batch or 1, tokens, head size].
"""

from __future__ import annotations

import torch
from torch import Tensor

from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    Kernel,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)

HEADS_PER_PROGRAM = 8


def reference(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, :, None] + torch.cat([-second, first], dim=-1) * sin[:, :, None]

    return rotate(query), rotate(key)


def row_pitch(x: Tensor) -> int | None:
    """From one token's heads to the next's, if all are so spaced and each token's lie together."""
    batch, tokens, heads, head_size = x.shape
    pitch = x.stride(1) if tokens > 1 else x.stride(0)
    together = x.stride(3) == 1 and (heads == 1 or x.stride(2) == head_size)
    return pitch if together and (batch == 1 or x.stride(0) == tokens * pitch) else None


def supports(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    batch, tokens, _, head_size = query.shape
    return (
        query.dtype in FLOAT_DTYPES
        and query.dtype == key.dtype == cos.dtype == sin.dtype
        and head_size % 2 == 0
        and key.shape == (batch, tokens, key.shape[2], head_size)
        and cos.shape == sin.shape
        and cos.shape in ((batch, tokens, head_size), (1, tokens, head_size))
        and None not in (row_pitch(query), row_pitch(key))
    )


@jit
def load_rotated(
    heads_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    table_row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`heads_ptr` points to the start of each head."""
    x = tl.load(heads_ptr + column, inside, 0.0)
    if cos_ptr is not None:
        cos = tl.load(cos_ptr + table_row * SIZE + column, column < SIZE, 0.0).to(tl.float32)
        sin = tl.load(sin_ptr + table_row * SIZE + column, column < SIZE, 0.0).to(tl.float32)
        partner = tl.load(heads_ptr + (column + SIZE // 2) % SIZE, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) * cos + partner * tl.where(column < SIZE // 2, -sin, sin)).to(x.dtype)
    return x


@jit(do_not_specialize=["table_rows"])
def _half_rotary_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_out_ptr: tl.tensor,
    key_out_ptr: tl.tensor,
    query_pitch: int,
    key_pitch: int,
    table_rows: int,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place = row % table_rows
    in_query, in_key = (head < QUERY_HEADS) & (column < SIZE), (head < KEY_HEADS) & (column < SIZE)
    query_ptr += row * query_pitch
    key_ptr += row * key_pitch
    query = load_rotated(query_ptr + head * SIZE, cos_ptr, sin_ptr, place, column, in_query, SIZE)
    key = load_rotated(key_ptr + head * SIZE, cos_ptr, sin_ptr, place, column, in_key, SIZE)
    tl.store(query_out_ptr + (row * QUERY_HEADS + head) * SIZE + column, query, in_query)
    tl.store(key_out_ptr + (row * KEY_HEADS + head) * SIZE + column, key, in_key)


def _launch(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, head_size = query.shape
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    launch(
        _half_rotary_program,
        (batch * tokens, blocks_needed(max(heads, key.shape[2]), HEADS_PER_PROGRAM)),
        *(query, key, cos.contiguous(), sin.contiguous(), *results),
        *(row_pitch(query), row_pitch(key), len(cos) * tokens),
        QUERY_HEADS=heads,
        KEY_HEADS=key.shape[2],
        SIZE=head_size,
        HEADS=HEADS_PER_PROGRAM,
        COLUMNS=power_of_two_above(head_size),
    )
    return results


half_rotary = Kernel("half_rotary", reference, supports, _launch)
