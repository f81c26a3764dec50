"""Unmasked attention that reads q, k and v where a joined matmul left them.

The inputs are [batch, tokens, heads, head size] views; the result is [batch, tokens, width].
A head is split into two power-of-two parts, so DiT's 72 costs 64 + 16 columns rather than 128.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import Kernel, jit, launch, power_of_two_above, tl

MAX_TOKENS = 256  # At 1,024 tokens, cuDNN through PyTorch is as fast.
TILE = 64
TALL_TILE_ROWS = 2**16


def _reference(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    _, tokens, _, head_size = query.shape
    # Triton's interpreter multiplies bfloat16 wrongly.
    dtypes = (torch.float16, torch.bfloat16) if query.is_cuda else (torch.float16,)
    return (
        query.dtype in dtypes
        and query.dtype == key.dtype == value.dtype
        and query.shape == key.shape == value.shape
        and query.stride() == key.stride() == value.stride()
        and query.stride()[2:] == (head_size, 1)
        and tokens * query.stride(1) < 2**31
        # On Hopper, Triton 3.6 miscompiles this program unless its loop is pipelined, which takes
        # two tiles or more and 16-byte loads.
        and tokens in range(2 * TILE, MAX_TOKENS + 1, TILE)
        and head_size in range(16, 129, 8)
        and query.stride(0) % 16 == query.stride(1) % 16 == 0
        and all(tensor.data_ptr() % 16 == 0 for tensor in (query, key, value))
    )


@jit
def load_part(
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


@jit
def _attention_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch_stride: int,
    token_stride: int,
    LOG2_SCALE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tiles = TOKENS // QUERIES
    program = tl.program_id(0)
    head = program // tiles % HEADS
    batch = (program // tiles // HEADS).to(tl.int64)
    start = batch * batch_stride + head * HEAD_SIZE
    row = program % tiles * QUERIES + tl.arange(0, QUERIES)

    query_rows = row * token_stride
    main = tl.arange(0, MAIN)
    query = load_part(query_ptr + start, query_rows, main, HEAD_SIZE)
    mixed = tl.zeros((QUERIES, MAIN), tl.float32)
    if TAIL > 0:
        tail = MAIN + tl.arange(0, TAIL)
        query_tail = load_part(query_ptr + start, query_rows, tail, HEAD_SIZE)
        mixed_tail = tl.zeros((QUERIES, TAIL), tl.float32)

    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    for first_key in range(0, TOKENS, KEYS):
        key_rows = (first_key + tl.arange(0, KEYS)) * token_stride
        key = load_part(key_ptr + start, key_rows, main, HEAD_SIZE)
        score = tl.dot(query, tl.trans(key))
        if TAIL > 0:
            key_tail = load_part(key_ptr + start, key_rows, tail, HEAD_SIZE)
            score = tl.dot(query_tail, tl.trans(key_tail), score)

        weight, shrink, peak, total = softmax_step(score, peak, total, LOG2_SCALE)
        weight = weight.to(query.dtype)
        value = load_part(value_ptr + start, key_rows, main, HEAD_SIZE)
        mixed = tl.dot(weight, value, mixed * shrink[:, None])
        if TAIL > 0:
            value_tail = load_part(value_ptr + start, key_rows, tail, HEAD_SIZE)
            mixed_tail = tl.dot(weight, value_tail, mixed_tail * shrink[:, None])

    out_row = out_ptr + ((batch * TOKENS + row[:, None]) * HEADS + head) * HEAD_SIZE
    reciprocal = (1.0 / total)[:, None]
    out = (mixed * reciprocal).to(query.dtype)
    tl.store(out_row + main[None, :], out, main[None, :] < HEAD_SIZE)
    if TAIL > 0:
        out_tail = (mixed_tail * reciprocal).to(query.dtype)
        tl.store(out_row + tail[None, :], out_tail, tail[None, :] < HEAD_SIZE)


def split_head(head_size: int) -> tuple[int, int]:
    whole = power_of_two_above(head_size)
    main = whole // 2
    tail = max(power_of_two_above(head_size - main), 16)
    return (main, tail) if main + tail < whole else (whole, 0)


def _launch(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, tokens, heads, head_size = query.shape
    out = query.new_empty(batch, tokens, heads * head_size)
    main, tail = split_head(head_size)
    # Taller tiles read the keys half as often, and pay once there are enough to fill the GPU.
    tall = tokens % (2 * TILE) == 0 and batch * heads * tokens >= TALL_TILE_ROWS
    queries = 2 * TILE if tall else TILE
    launch(
        _attention_program,
        (batch * heads * tokens // queries,),
        *(query, key, value, out),
        *query.stride()[:2],
        LOG2_SCALE=math.log2(math.e) / math.sqrt(head_size),
        TOKENS=tokens,
        HEADS=heads,
        HEAD_SIZE=head_size,
        MAIN=main,
        TAIL=tail,
        QUERIES=queries,
        KEYS=TILE,
        num_stages=3,
    )
    return out


attention = Kernel("attention", _reference, _supports, _launch)
