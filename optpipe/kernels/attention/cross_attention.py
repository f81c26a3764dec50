"""Attention to a prompt, with a bias for each of its tokens.

The inputs are [batch, tokens, heads, head size] views, and `bias` is [batch, keys]. The result is
[batch, queries, width]. Trailing keys whose bias is 9,000 or more below the greatest are padding,
and are not read, so the cost follows the length of the prompt.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.attention.self_attention import load_part, softmax_step, split_head
from optpipe.kernels.dispatch import Kernel, blocks_needed, is_compiled, jit, launch, tl

QUERIES, KEYS = 128, 64
MAX_KEYS = 512  # On longer sequences cuDNN is faster.


def _reference(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mask = None if bias is None else bias[:, None, None]
    out = functional.scaled_dot_product_attention(query, key, value, mask)
    return out.transpose(1, 2).flatten(2)


def _supports(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    batch, keys, heads, head_size = key.shape
    # Triton's interpreter multiplies bfloat16 wrongly.
    dtypes = (torch.float16, torch.bfloat16) if query.is_cuda else (torch.float16,)
    return (
        query.dtype in dtypes
        and query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key.stride() == value.stride()
        and query.shape == (batch, query.shape[1], heads, head_size)
        and 0 < keys <= MAX_KEYS
        and head_size in range(16, 81, 8)
        and (bias is None or (bias.shape == (batch, keys) and bias.is_contiguous()))
        # On Hopper, Triton 3.6 miscompiles the loop unless 16-byte loads let it be pipelined.
        and all(
            x.stride()[2:] == (head_size, 1)
            and x.stride(0) % 16 == x.stride(1) % 16 == x.data_ptr() % 16 == 0
            and x.shape[1] * x.stride(1) < 2**31
            for x in (query, key, value)
        )
    )


@jit(do_not_specialize=["queries", "keys"])
def _cross_attention_program(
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
) -> None:
    tiles = tl.cdiv(queries, QUERIES)
    program = tl.program_id(0)
    head = program // tiles % HEADS
    batch = (program // tiles // HEADS).to(tl.int64)
    query_ptr += batch * query_batch_stride + head * HEAD_SIZE
    key_ptr += batch * key_batch_stride + head * HEAD_SIZE
    value_ptr += batch * key_batch_stride + head * HEAD_SIZE
    row = program % tiles * QUERIES + tl.arange(0, QUERIES)

    # Tokens past the end read the last one, and count for nothing.
    query_rows = tl.minimum(row, queries - 1) * query_stride
    main = tl.arange(0, MAIN)
    query = load_part(query_ptr, query_rows, main, HEAD_SIZE)
    mixed = tl.zeros((QUERIES, MAIN), tl.float32)
    if TAIL > 0:
        tail = MAIN + tl.arange(0, TAIL)
        query_tail = load_part(query_ptr, query_rows, tail, HEAD_SIZE)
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
        key_rows = tl.minimum(token, keys - 1) * key_stride
        score = tl.dot(query, tl.trans(load_part(key_ptr, key_rows, main, HEAD_SIZE)))
        if TAIL > 0:
            key_tail = load_part(key_ptr, key_rows, tail, HEAD_SIZE)
            score = tl.dot(query_tail, tl.trans(key_tail), score)
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + token, token < keys, float("-inf"))
            score += (bias.to(tl.float32) * (1.4426950408889634 / LOG2_SCALE))[None, :]
        else:
            score += tl.where(token < keys, 0.0, float("-inf"))[None, :]

        weight, shrink, peak, total = softmax_step(score, peak, total, LOG2_SCALE)
        weight = weight.to(query.dtype)
        value = load_part(value_ptr, key_rows, main, HEAD_SIZE)
        mixed = tl.dot(weight, value, mixed * shrink[:, None])
        if TAIL > 0:
            value_tail = load_part(value_ptr, key_rows, tail, HEAD_SIZE)
            mixed_tail = tl.dot(weight, value_tail, mixed_tail * shrink[:, None])

    out_row = out_ptr + ((batch * queries + row[:, None]) * HEADS + head) * HEAD_SIZE
    reciprocal, real = (1.0 / total)[:, None], row[:, None] < queries
    out = (mixed * reciprocal).to(query.dtype)
    tl.store(out_row + main[None, :], out, real & (main[None, :] < HEAD_SIZE))
    if TAIL > 0:
        out_tail = (mixed_tail * reciprocal).to(query.dtype)
        tl.store(out_row + tail[None, :], out_tail, real & (tail[None, :] < HEAD_SIZE))


def _launch(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    batch, queries, heads, head_size = query.shape
    out = query.new_empty(batch, queries, heads * head_size)
    main, tail = split_head(head_size)
    launch(
        _cross_attention_program,
        (batch * heads * blocks_needed(queries, QUERIES),),
        *(query, key, value, bias, out, queries, key.shape[1]),
        *(*query.stride()[:2], *key.stride()[:2]),
        LOG2_SCALE=math.log2(math.e) / math.sqrt(head_size),
        HEADS=heads,
        HEAD_SIZE=head_size,
        MAIN=main,
        TAIL=tail,
        QUERIES=QUERIES,
        KEYS=KEYS,
        MAX_KEYS=MAX_KEYS,
        num_stages=3,
    )
    return out


cross_attention = Kernel("cross_attention", _reference, _supports, _launch)
