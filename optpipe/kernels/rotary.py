"""A norm and rotary positions for q and k, read where a joined matmul left them.

`query` and `key` are [batch, tokens, heads, head size] views, and `key` may have fewer heads.
`cos` and `sin` are [tokens, angles], [batch or 1, tokens, angles], or None for no rotation. With
too few angles for a head, its first columns turn and the rest pass. The other arguments are the
fields of `RotaryOptions`.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    Kernel,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)

BASE = 10000.0
TILE = 1024  # Columns of q, and as many of k, that a program takes when heads are independent.
MAX_SPAN = 16384  # The columns of one norm must fit in one program's registers.
COLUMNS_PER_WARP = 512


class RotaryOptions(NamedTuple):
    layout: Literal["pairs", "halves"] = "pairs"
    """Column 2j turns with 2j + 1, by one of head size / 2 angles. In halves, as Llama has them,
    column j turns with j + head size / 2, and the tables hold each angle twice."""
    norm: Literal["rms", "layer"] = "rms"
    eps: float = 0.0
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    """A norm spans as many columns as its weight: a head's, or all heads'. No weight, no norm."""
    query_bias: Tensor | None = None
    key_bias: Tensor | None = None
    text_tokens: int = 0
    """So many leading tokens take the text weights, if there are any."""
    query_text_weight: Tensor | None = None
    key_text_weight: Tensor | None = None
    keep_pitch: bool = False
    """Space the results' tokens as the inputs' are, so that they match v where it lies."""
    weight_offset: float = 0.0
    """Added to the norms' weights. Gemma's is 1."""


def rotary_table(tokens: int, head_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The cosines and the sines of each token's angles: float32 [tokens, head size / 2]."""
    columns = torch.arange(0, head_size, 2, dtype=torch.float32, device=device)
    positions = torch.arange(tokens, dtype=torch.float32, device=device)
    angles = positions[:, None] * (columns * (-math.log(BASE) / head_size)).exp()
    return angles.cos(), angles.sin()


def turned_columns(cos: Tensor, layout: str) -> int:
    return cos.shape[-1] * (1 if layout == "halves" else 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, layout: str = "pairs") -> Tensor:
    if (turned := turned_columns(cos, layout)) < x.shape[-1]:
        return torch.cat([rotate(x[..., :turned], cos, sin, layout), x[..., turned:]], dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)  # If float32, they widen the arithmetic.
    if layout == "halves":
        first, second = x.chunk(2, dim=-1)
        return (x * cos + torch.cat([-second, first], dim=-1) * sin).type_as(x)
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    return pairs.flatten(-2).to(x.dtype)


def _reference(
    query: Tensor,
    key: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    layout: str,
    norm: str,
    eps: float,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    text_tokens: int,
    query_text_weight: Tensor | None,
    key_text_weight: Tensor | None,
    keep_pitch: bool,
    weight_offset: float,
) -> tuple[Tensor, Tensor]:
    def prepare(x: Tensor, weight: Any, bias: Tensor | None, text_weight: Tensor | None) -> Tensor:
        if weight is not None:
            by_head = weight.shape == x.shape[3:]
            spans = x if by_head else x.flatten(2).unflatten(2, (-1, len(weight)))
            normalize = functional.rms_norm if norm == "rms" else functional.layer_norm
            spans = normalize(spans, weight.shape, eps=eps)
            if text_weight is not None:
                is_text = torch.arange(x.shape[1], device=x.device)[:, None, None] < text_tokens
                weight = text_weight.where(is_text, weight)
            if weight_offset:
                weight = weight.float() + weight_offset
            spans = spans * weight if bias is None else bias.addcmul(spans, weight)
            x = (spans if by_head else spans.view(x.shape)).type_as(x)
        return x if cos is None or sin is None else rotate(x, cos, sin, layout)

    return (
        prepare(query, query_weight, query_bias, query_text_weight),
        prepare(key, key_weight, key_bias, key_text_weight),
    )


def row_pitch(x: Tensor) -> int | None:
    """From one token's heads to the next's, if all are so spaced and each token's lie together."""
    batch, tokens, heads, head_size = x.shape
    pitch = x.stride(1) if tokens > 1 else x.stride(0)
    together = x.stride(3) == 1 and (heads == 1 or x.stride(2) == head_size)
    return pitch if together and (batch == 1 or x.stride(0) == tokens * pitch) else None


def _is_across_heads(query: Tensor, options: RotaryOptions) -> bool:
    return options.query_weight is not None and len(options.query_weight) > query.shape[3]


def _supports(query: Tensor, key: Tensor, cos: Tensor | None, sin: Any, *rest: Any) -> bool:
    (batch, tokens, heads, head_size), options = query.shape, RotaryOptions(*rest)
    turned = head_size if cos is None else turned_columns(cos, options.layout)
    table = tokens, turned if options.layout == "halves" else turned // 2

    def is_readable(x: Tensor, *vectors: Tensor | None) -> bool:
        width = x.shape[2] * head_size
        span = width if _is_across_heads(query, options) else head_size
        return (
            width <= (row_pitch(x) or 0)
            and span <= MAX_SPAN
            and all(
                (v.shape, v.stride(), v.dtype) == ((span,), (1,), x.dtype)
                for v in vectors
                if v is not None
            )
        )

    return (
        query.dtype in FLOAT_DTYPES
        and (key.dtype, key.shape) == (query.dtype, (batch, tokens, key.shape[2], head_size))
        and key.shape[2] <= heads
        and head_size % 2 == turned % 2 == 0 < turned <= head_size
        and (cos is None or cos.shape == sin.shape in (table, (1, *table), (batch, *table)))
        and is_readable(query, options.query_weight, options.query_bias, options.query_text_weight)
        and is_readable(key, options.key_weight, options.key_bias, options.key_text_weight)
    )


@jit
def _normed(
    x: tl.tensor,
    column: tl.tensor,
    SPAN: tl.constexpr,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: float,
    centred: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    x = x.to(tl.float32)
    if weight_ptr is not None:
        inside = column < SPAN
        if centred:
            x = tl.where(inside, x - tl.sum(x, 1)[:, None] / SPAN, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1) / SPAN + eps)[:, None]
        weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
        x *= weight + OFFSET if OFFSET != 0 else weight
        if bias_ptr is not None:
            x += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    return x


@jit
def load_rotated(
    spans_ptr: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    SPAN: tl.constexpr,
    SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    LAYOUT: tl.constexpr,
    OFFSET: tl.constexpr,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    table_row: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: float,
    centred: tl.tensor,
) -> tl.tensor:
    """A tile whose rows start at `spans_ptr`. Each is `SPAN` columns: whole heads of `SIZE`."""
    x = tl.load(spans_ptr + column, inside, 0.0)
    if cos_ptr is None:
        x = _normed(x, column, SPAN, weight_ptr, bias_ptr, eps, centred, OFFSET)
    elif LAYOUT == "halves":
        place = column % SIZE if TURNED == SIZE else column % SIZE % TURNED
        angle = table_row * TURNED + place
        cos, sin = tl.load(cos_ptr + angle).to(tl.float32), tl.load(sin_ptr + angle).to(tl.float32)
        if TURNED == SIZE:
            partner = column // SIZE * SIZE + (column + SIZE // 2) % SIZE
        else:
            turns = column % SIZE < TURNED
            partner = tl.where(turns, column - place + (place + TURNED // 2) % TURNED, column)
            cos, sin = tl.where(turns, cos, 1.0), tl.where(turns, sin, 0.0)
        y = tl.load(spans_ptr + partner, inside, 0.0)
        x = _normed(x, column, SPAN, weight_ptr, bias_ptr, eps, centred, OFFSET)
        y = _normed(y, partner, SPAN, weight_ptr, bias_ptr, eps, centred, OFFSET)
        x = x * cos + y * tl.where(place < TURNED // 2, -sin, sin)
    else:
        first_angle = table_row * (TURNED // 2)
        pair = tl.arange(0, x.shape[1] // 2)[None, :] % (SIZE // 2)
        angle, turns = first_angle + pair, pair < TURNED // 2
        if TURNED == SIZE:
            cos, sin = tl.load(cos_ptr + angle), tl.load(sin_ptr + angle)
        else:
            cos, sin = tl.load(cos_ptr + angle, turns, 1.0), tl.load(sin_ptr + angle, turns, 0.0)
        x = _normed(x, column, SPAN, weight_ptr, bias_ptr, eps, centred, OFFSET)
        first, second = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = tl.reshape(tl.join(first * cos - second * sin, first * sin + second * cos), x.shape)
    return x.to(spans_ptr.dtype.element_ty)


@jit(do_not_specialize=["text_tokens", "tokens", "table_rows"])
def _rotary_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    query_out_ptr: tl.tensor,
    key_out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    NORM: tl.constexpr,
    eps: float,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    query_bias_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    text_tokens: int,
    query_text_weight_ptr: tl.tensor,
    key_text_weight_ptr: tl.tensor,
    KEEP_PITCH: tl.constexpr,
    OFFSET: tl.constexpr,
    tokens: int,
    table_rows: int,
    query_pitch: int,
    key_pitch: int,
    QUERY_WIDTH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    ACROSS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Takes `HEADS` of one token's heads, of both q and k. If `ACROSS`, all heads of just one."""
    groups: tl.constexpr = 1 if ACROSS else (QUERY_WIDTH // SIZE + HEADS - 1) // HEADS
    row = tl.program_id(0) // groups
    token = row % tokens
    start = (tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS))[:, None] * SIZE
    column = tl.arange(0, COLUMNS)[None, :]
    if query_text_weight_ptr is not None:
        query_weight_ptr = tl.where(token < text_tokens, query_text_weight_ptr, query_weight_ptr)
        key_weight_ptr = tl.where(token < text_tokens, key_text_weight_ptr, key_weight_ptr)
    table_row = tl.where(row < table_rows, row, token).to(tl.int64)
    of_query = cos_ptr, sin_ptr, table_row, query_weight_ptr, query_bias_ptr, eps, NORM == "layer"
    of_key = cos_ptr, sin_ptr, table_row, key_weight_ptr, key_bias_ptr, eps, NORM == "layer"

    row = row.to(tl.int64)
    query_ptr += row * query_pitch + start
    key_ptr += row * key_pitch + start
    query_out_ptr += row * (query_pitch if KEEP_PITCH else QUERY_WIDTH) + start + column
    key_out_ptr += row * (key_pitch if KEEP_PITCH else KEY_WIDTH) + start + column
    if not ACROSS:
        in_query = (start < QUERY_WIDTH) & (column < SIZE)
        in_key = (start < KEY_WIDTH) & (column < SIZE)
        query = load_rotated(
            query_ptr, column, in_query, SIZE, SIZE, TURNED, LAYOUT, OFFSET, *of_query
        )
        key = load_rotated(key_ptr, column, in_key, SIZE, SIZE, TURNED, LAYOUT, OFFSET, *of_key)
        tl.store(query_out_ptr, query, in_query)
        tl.store(key_out_ptr, key, in_key)
    elif tl.program_id(1) == 0:
        inside = column < QUERY_WIDTH
        out = load_rotated(
            query_ptr, column, inside, QUERY_WIDTH, SIZE, TURNED, LAYOUT, OFFSET, *of_query
        )
        tl.store(query_out_ptr, out, inside)
    else:
        inside = column < KEY_WIDTH
        out = load_rotated(
            key_ptr, column, inside, KEY_WIDTH, SIZE, TURNED, LAYOUT, OFFSET, *of_key
        )
        tl.store(key_out_ptr, out, inside)


def _empty_result(x: Tensor, keep_pitch: bool) -> Tensor:
    if not keep_pitch:
        return x.new_empty(x.shape)
    return x.new_empty(*x.shape[:2], row_pitch(x) or 0).as_strided(x.shape, x.stride())


def _launch(query: Tensor, key: Tensor, cos: Any, sin: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    (batch, tokens, heads, head_size), options = query.shape, RotaryOptions(*rest)
    results = _empty_result(query, options.keep_pitch), _empty_result(key, options.keep_pitch)
    table_rows = 0
    if cos is not None:
        cos, sin, table_rows = cos.contiguous(), sin.contiguous(), cos.shape[:-1].numel()
    across = _is_across_heads(query, options)
    columns = power_of_two_above(heads * head_size if across else head_size)
    group = 1 if across else max(TILE // columns, 1)
    launch(
        _rotary_program,
        (batch * tokens, 2) if across else (batch * tokens * blocks_needed(heads, group),),
        *(query, key, *results, cos, sin, *options),
        *(tokens, table_rows, row_pitch(query), row_pitch(key)),
        QUERY_WIDTH=heads * head_size,
        KEY_WIDTH=key.shape[2] * head_size,
        SIZE=head_size,
        TURNED=head_size if cos is None else turned_columns(cos, options.layout),
        ACROSS=across,
        HEADS=group,
        COLUMNS=columns,
        num_warps=min(max(columns // COLUMNS_PER_WARP, 1), 16) if across else 4,
    )
    return results


rotary = Kernel("rotary", _reference, _supports, _launch)
