"""Long attention by cuDNN, which is a fifteenth slower unless the keys fill whole tiles.

So they are padded, with values of zero. The padding still takes a share of each softmax, which is
known from the log of its sum and is divided out. A padding key is the mean of many real ones: by
Jensen's inequality its share is then small, whatever the scores, and the division loses no digits.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from optpipe.kernels.dispatch import blocks_needed, capability, jit, launch, power_of_two_above, tl

TILE = 128
MIN_KEYS = 16384  # With fewer, copying them costs what it saves.
AVERAGED_KEYS = 1024
HEADS = 8  # For each program.


@jit(do_not_specialize=["keys", "padded"])
def _pad_program(
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    filler_ptr: tl.tensor,
    key_out_ptr: tl.tensor,
    value_out_ptr: tl.tensor,
    keys: int,
    padded: int,
    key_batch_stride: int,
    key_stride: int,
    value_batch_stride: int,
    value_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // padded, row % padded
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    key_ptr += batch * key_batch_stride + token * key_stride
    value_ptr += batch * value_batch_stride + token * value_stride
    if token < keys:
        key, value = tl.load(key_ptr + column, inside), tl.load(value_ptr + column, inside)
    else:
        key = tl.load(filler_ptr + batch * WIDTH + column, inside)
        value = tl.zeros((BLOCK,), key.dtype)
    tl.store(key_out_ptr + row * WIDTH + column, key, inside)
    tl.store(value_out_ptr + row * WIDTH + column, value, inside)


@jit(do_not_specialize=["queries", "fillers"])
def _correct_program(
    out_ptr: tl.tensor,
    query_ptr: tl.tensor,
    filler_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    queries: int,
    fillers: int,
    query_batch_stride: int,
    query_stride: int,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // queries, row % queries
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column, real = head * SIZE + tl.arange(0, SIZE)[None, :], head < ALL_HEADS
    query = tl.load(query_ptr + batch * query_batch_stride + token * query_stride + column, real, 0)
    filler = tl.load(filler_ptr + batch * ALL_HEADS * SIZE + column, real, 0)
    log_sum = tl.load(log_sum_ptr + (batch * ALL_HEADS + head) * queries + token, real, 0.0)
    place = out_ptr + row * ALL_HEADS * SIZE + column
    out = tl.load(place, real, 0).to(tl.float32)
    score = tl.sum(query.to(tl.float32) * filler.to(tl.float32), 1)[:, None] * SCALE
    share = fillers * tl.exp(score - log_sum)
    tl.store(place, (out / (1 - share)).to(query.dtype), real)


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    _, keys, _, size = key.shape
    if keys < MIN_KEYS or keys % TILE == 0 or size != 128 or not query.is_cuda:
        return False
    choice = torch._fused_sdp_choice(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    )
    return (
        choice == SDPBackend.CUDNN_ATTENTION.value
        and capability(query.device) == (9, 0)
        and key.shape == value.shape
        and all(x.stride()[2:] == (size, 1) for x in (query, key, value))
    )


def _attend(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the log of each softmax's sum."""
    query, key, value = (x.transpose(1, 2) for x in tensors)
    if query.is_cpu:  # Under Triton's interpreter.
        out, log_sums = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    else:
        out, log_sums, *_ = torch._scaled_dot_product_cudnn_attention(query, key, value, None, True)
    return out.transpose(1, 2).contiguous(), log_sums.contiguous()


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, keys, heads, size = key.shape
    queries, padded = query.shape[1], blocks_needed(keys, TILE) * TILE
    filler = key[:, -AVERAGED_KEYS:].mean(1).contiguous()
    whole = key.new_empty(batch, padded, heads, size), value.new_empty(batch, padded, heads, size)
    group = min(HEADS, power_of_two_above(heads))
    groups = blocks_needed(heads, group)
    launch(
        _pad_program,
        (batch * padded, groups),
        *(key, value, filler, *whole, keys, padded, *key.stride()[:2], *value.stride()[:2]),
        WIDTH=heads * size,
        BLOCK=group * size,
    )
    out, log_sums = _attend(query, *whole)
    launch(
        _correct_program,
        (batch * queries, groups),
        *(out, query, filler, log_sums, queries, padded - keys, *query.stride()[:2]),
        ALL_HEADS=heads,
        HEADS=group,
        SIZE=size,
        SCALE=size**-0.5,
    )
    return out.flatten(2)
