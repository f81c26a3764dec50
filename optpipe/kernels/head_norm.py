"""An RMS norm of each head of q and k, then any rotary positions, read where a matmul left them.

`query` and `key` are [batch, tokens, heads, head size] views. The first `text_tokens` take the
added weights. `cos` and `sin` are float32 [tokens, head size / 2]; adjacent columns form a pair.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, blocks_needed, jit, launch, tl
from optpipe.kernels.rotary import rotate

COLUMNS = 1024  # Of q, and as many of k, for one program.
WARPS = 4


def _reference(
    query: Tensor,
    key: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    query_weight: Tensor,
    key_weight: Tensor,
    added_query_weight: Tensor,
    added_key_weight: Tensor,
    text_tokens: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    is_text = torch.arange(query.shape[1], device=query.device)[:, None, None] < text_tokens

    def prepare(x: Tensor, weight: Tensor, added_weight: Tensor) -> Tensor:
        x = functional.rms_norm(x, x.shape[-1:], None, eps) * added_weight.where(is_text, weight)
        return x if cos is None or sin is None else rotate(x, cos, sin)

    return (
        prepare(query, query_weight, added_query_weight),
        prepare(key, key_weight, added_key_weight),
    )


def _supports(query: Tensor, key: Tensor, cos: Tensor | None, *rest: Any) -> bool:
    _, tokens, _, head_size = query.shape
    sin, *weights = rest[:5]
    return (
        query.dtype in FLOAT_DTYPES
        and head_size in (16, 32, 64, 128, 256)
        and (key.dtype, key.shape, key.stride()) == (query.dtype, query.shape, query.stride())
        and query.stride()[2:] == (head_size, 1)
        and all(w.shape == (head_size,) and w.is_contiguous() for w in weights)
        and all(w.dtype == query.dtype for w in weights)
        and (cos is None) == (sin is None)
        and all(
            t.shape == (tokens, head_size // 2) and t.dtype == torch.float32 and t.is_contiguous()
            for t in (cos, sin)
            if t is not None
        )
    )


@jit
def _prepare(
    x: tl.tensor,
    weight: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    token: tl.tensor,
    eps: float,
) -> tl.tensor:
    heads: tl.constexpr = x.shape[0]
    size: tl.constexpr = x.shape[1]
    out = x.to(tl.float32)
    out *= tl.rsqrt(tl.sum(out * out, 1) / size + eps)[:, None] * weight.to(tl.float32)
    if cos_ptr is not None:
        angle = token * (size // 2) + tl.arange(0, size // 2)[None, :]
        cos, sin = tl.load(cos_ptr + angle), tl.load(sin_ptr + angle)
        first, second = tl.split(tl.reshape(out, (heads, size // 2, 2)))
        out = tl.join(first * cos - second * sin, first * sin + second * cos)
    return tl.reshape(out, (heads, size)).to(x.dtype)


@jit(do_not_specialize=["tokens", "text_tokens"])
def _head_norm_program(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    query_out_ptr: tl.tensor,
    key_out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    added_query_weight_ptr: tl.tensor,
    added_key_weight_ptr: tl.tensor,
    text_tokens: int,
    eps: float,
    tokens: int,
    batch_stride: int,
    token_stride: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    row = tl.program_id(0) // groups
    batch, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    head = tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)[:, None]
    column = tl.arange(0, HEAD_SIZE)[None, :]
    within_row, inside = head * HEAD_SIZE + column, head < HEADS

    start = batch * batch_stride + token * token_stride
    query = tl.load(query_ptr + start + within_row, inside, 0.0)
    key = tl.load(key_ptr + start + within_row, inside, 0.0)
    if token < text_tokens:
        query_weight = tl.load(added_query_weight_ptr + column)
        key_weight = tl.load(added_key_weight_ptr + column)
    else:
        query_weight = tl.load(query_weight_ptr + column)
        key_weight = tl.load(key_weight_ptr + column)
    query = _prepare(query, query_weight, cos_ptr, sin_ptr, token, eps)
    key = _prepare(key, key_weight, cos_ptr, sin_ptr, token, eps)
    place = row.to(tl.int64) * (HEADS * HEAD_SIZE) + within_row
    tl.store(query_out_ptr + place, query, inside)
    tl.store(key_out_ptr + place, key, inside)


def _launch(query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, head_size = query.shape
    results = query.new_empty(query.shape), key.new_empty(key.shape)
    group = COLUMNS // head_size
    launch(
        _head_norm_program,
        (batch * tokens * blocks_needed(heads, group),),
        *(query, key, *results, *rest, tokens, *query.stride()[:2]),
        HEADS=heads,
        HEAD_SIZE=head_size,
        GROUP=group,
        num_warps=WARPS,
    )
    return results


head_norm = Kernel("head_norm", _reference, _supports, _launch)
