"""Attention to a few keys, reading q, k and v where a joined matmul left them.

The inputs are [batch, tokens, heads, head size] views; the result is [batch, queries, width].
A head is split into two power-of-two parts, so DiT's 72 costs 64 + 16 columns rather than 128.

`attention` is unmasked self-attention over whole tiles, and hands very long ones to
`padded_attention`. `cross_attention` takes any lengths and a [batch, keys] `bias`. Trailing keys
whose bias is 9,000 or more below the greatest are padding, and are not read, so the cost follows
the length of the prompt.

On Hopper, Triton 3.6 miscompiles the loop unless it is pipelined. That takes 16-byte loads and, if
the length is a constant, two tiles or more.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.attention import padded_attention
from optpipe.kernels.dispatch import (
    Kernel,
    blocks_needed,
    is_compiled,
    jit,
    launch,
    power_of_two_above,
    tl,
)

MAX_TOKENS = 256  # Of self-attention. At 1,024 tokens, cuDNN through PyTorch is as fast.
MAX_KEYS = 512  # Of cross-attention. On longer prompts cuDNN is faster.
TILE = 64
TALL_TILE_ROWS = 2**16


def _reference(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mask = None if bias is None else bias[:, None, None]
    out = functional.scaled_dot_product_attention(query, key, value, mask)
    return out.transpose(1, 2).flatten(2)


def _is_readable(query: Tensor, key: Tensor, value: Tensor) -> bool:
    batch, _, heads, head_size = key.shape
    # Triton's interpreter multiplies bfloat16 wrongly.
    dtypes = (torch.float16, torch.bfloat16) if query.is_cuda else (torch.float16,)
    return (
        query.dtype in dtypes
        and query.dtype == key.dtype == value.dtype
        and (key.shape, key.stride()) == (value.shape, value.stride())
        and query.shape == (batch, query.shape[1], heads, head_size)
        and query.data_ptr() % 16 == key.data_ptr() % 16 == value.data_ptr() % 16 == 0
        and all(
            x.stride()[2:] == (head_size, 1)
            and x.stride(0) % 16 == x.stride(1) % 16 == 0
            and x.shape[1] * x.stride(1) < 2**31
            for x in (query, key)
        )
    )


def _supports_self(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> bool:
    _, tokens, _, head_size = key.shape
    if tokens > MAX_TOKENS:
        return bias is None and padded_attention.supports(query, key, value)
    return (
        bias is None
        and tokens in range(2 * TILE, MAX_TOKENS + 1, TILE)
        and head_size in range(16, 129, 8)
        and (query.shape, query.stride()) == (key.shape, key.stride())
        and _is_readable(query, key, value)
    )


def _supports_cross(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> bool:
    batch, keys, _, head_size = key.shape
    return (
        0 < keys <= MAX_KEYS
        and head_size in range(16, 81, 8)
        and (bias is None or (bias.shape == (batch, keys) and bias.is_contiguous()))
        and _is_readable(query, key, value)
    )


@jit
def _load_part(
    head_ptr: tl.tensor, rows: tl.tensor, column: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """Some columns of a head, for the tokens at the offsets `rows`."""
    return tl.load(head_ptr + rows[:, None] + column[None, :], column[None, :] < HEAD_SIZE, 0.0)


@jit
def softmax_step(
    score: tl.tensor, peak: tl.tensor, total: tl.tensor, LOG2_SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax: what was summed so far shrinks when a larger score turns up."""
    new_peak = tl.maximum(peak, tl.max(score, 1) * LOG2_SCALE)
    weight = tl.exp2(score * LOG2_SCALE - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    return weight, shrink, new_peak, total * shrink + tl.sum(weight, 1)


@jit(do_not_specialize=["queries", "keys"])
def _attention_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    queries: int,
    keys: int,
    query_batch_stride: int,
    query_stride: int,
    key_batch_stride: int,
    key_stride: int,
    LOG2_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MAX_KEYS: tl.constexpr,
    CROSS: tl.constexpr,
) -> None:
    if not CROSS:  # The length is a constant, and one set of offsets serves q, k and v.
        queries, keys = MAX_KEYS, MAX_KEYS
        key_batch_stride, key_stride = query_batch_stride, query_stride
    tiles = tl.cdiv(queries, QUERIES)
    program = tl.program_id(0)
    head = program // tiles % HEADS
    batch = (program // tiles // HEADS).to(tl.int64)
    query_ptr += batch * query_batch_stride + head * HEAD_SIZE
    key_ptr += batch * key_batch_stride + head * HEAD_SIZE
    value_ptr += batch * key_batch_stride + head * HEAD_SIZE
    row = program % tiles * QUERIES + tl.arange(0, QUERIES)

    # Tokens past the end read the last one, and count for nothing.
    query_rows = (tl.minimum(row, queries - 1) if CROSS else row) * query_stride
    main = tl.arange(0, MAIN)
    query = _load_part(query_ptr, query_rows, main, HEAD_SIZE)
    mixed = tl.zeros((QUERIES, MAIN), tl.float32)
    if TAIL > 0:
        tail = MAIN + tl.arange(0, TAIL)
        query_tail = _load_part(query_ptr, query_rows, tail, HEAD_SIZE)
        mixed_tail = tl.zeros((QUERIES, TAIL), tl.float32)

    if bias_ptr is not None:
        bias_ptr += batch * keys
        every = tl.arange(0, MAX_KEYS)
        biases = tl.load(bias_ptr + every, every < keys, float("-inf")).to(tl.float32)
        keys = tl.max(tl.where(biases >= tl.max(biases) - 9000.0, every + 1, 1))
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    # The interpreter can only count to a constant.
    for first_key in range(0, keys if is_compiled() else MAX_KEYS, KEYS):
        token = first_key + tl.arange(0, KEYS)
        key_rows = (tl.minimum(token, keys - 1) if CROSS else token) * key_stride
        score = tl.dot(query, tl.trans(_load_part(key_ptr, key_rows, main, HEAD_SIZE)))
        if TAIL > 0:
            key_tail = _load_part(key_ptr, key_rows, tail, HEAD_SIZE)
            score = tl.dot(query_tail, tl.trans(key_tail), score)
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + token, token < keys, float("-inf"))
            score += (bias.to(tl.float32) * (1.4426950408889634 / LOG2_SCALE))[None, :]
        elif CROSS:
            score += tl.where(token < keys, 0.0, float("-inf"))[None, :]

        weight, shrink, peak, total = softmax_step(score, peak, total, LOG2_SCALE)
        weight = weight.to(query.dtype)
        value = _load_part(value_ptr, key_rows, main, HEAD_SIZE)
        mixed = tl.dot(weight, value, mixed * shrink[:, None])
        if TAIL > 0:
            value_tail = _load_part(value_ptr, key_rows, tail, HEAD_SIZE)
            mixed_tail = tl.dot(weight, value_tail, mixed_tail * shrink[:, None])

    out_row = out_ptr + ((batch * queries + row[:, None]) * HEADS + head) * HEAD_SIZE
    reciprocal = (1.0 / total)[:, None]
    real = row[:, None] < queries if CROSS else True
    out = (mixed * reciprocal).to(query.dtype)
    tl.store(out_row + main[None, :], out, real & (main[None, :] < HEAD_SIZE))
    if TAIL > 0:
        out_tail = (mixed_tail * reciprocal).to(query.dtype)
        tl.store(out_row + tail[None, :], out_tail, real & (tail[None, :] < HEAD_SIZE))


def _split_head(head_size: int) -> tuple[int, int]:
    whole = power_of_two_above(head_size)
    main = whole // 2
    tail = max(power_of_two_above(head_size - main), 16)
    return (main, tail) if main + tail < whole else (whole, 0)


def _launch(
    cross: bool, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Tensor:
    batch, queries, heads, head_size = query.shape
    out = query.new_empty(batch, queries, heads * head_size)
    main, tail = _split_head(head_size)
    # Taller tiles read the keys half as often, and pay once there are enough to fill the GPU.
    tall = queries % (2 * TILE) == 0 and batch * heads * queries >= TALL_TILE_ROWS
    rows = 2 * TILE if tall or cross else TILE
    launch(
        _attention_program,
        (batch * heads * blocks_needed(queries, rows),),
        *(query, key, value, bias, out, queries, key.shape[1]),
        *(*query.stride()[:2], *key.stride()[:2]),
        LOG2_SCALE=math.log2(math.e) / math.sqrt(head_size),
        HEADS=heads,
        HEAD_SIZE=head_size,
        MAIN=main,
        TAIL=tail,
        QUERIES=rows,
        KEYS=TILE,
        MAX_KEYS=MAX_KEYS if cross else queries,
        CROSS=cross,
        num_stages=3,
    )
    return out


def _launch_self(query: Tensor, key: Tensor, value: Tensor, bias: None = None) -> Tensor:
    if key.shape[1] > MAX_TOKENS:
        return padded_attention.attention(query, key, value)
    return _launch(False, query, key, value)


attention = Kernel("attention", _reference, _supports_self, _launch_self)
cross_attention = Kernel("cross_attention", _reference, _supports_cross, partial(_launch, True))
