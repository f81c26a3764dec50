"""Weights in 4 bits, in groups of 64 along a row: a weight is about `(level - 8) * scale + offset`.

`weight_q` is int16, [width, depth / 4]. A group takes 16 words, and nibble j of its word i holds
the level of its weight 16j + i. So masking one nibble gives 16 neighbours, a tensor core's operand.
`scales` is bfloat16, [width, groups, 2]: each group's scale, then its offset.
"""

from __future__ import annotations

import torch
from torch import Tensor

from optpipe.kernels.dispatch import blocks_needed, jit, launch, tl

GROUP = 64
_GROUPS_AT_ONCE = 64


def pack(groups: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """`weight_q` and `scales` for float32 [width, groups, 64], with each weight's nearest level."""
    scales = torch.cat([scale, offset], dim=-1).bfloat16()
    levels = nearest_levels(groups, *scales.float().split(1, dim=-1)).add_(8).to(torch.int16)
    a, b, c, d = levels.chunk(4, dim=-1)
    return (a | b << 4 | c << 8 | d << 12).flatten(1), scales


def nearest_levels(groups: Tensor, scale: Tensor | float, offset: Tensor) -> Tensor:
    """From -8 to 7."""
    return (groups - offset).div_(scale).round_().clamp_(-8, 7)


def dequantize(weight_q: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    words = weight_q.unflatten(1, (-1, GROUP // 4))
    levels = torch.cat([words >> shift for shift in (0, 4, 8, 12)], dim=-1).bitwise_and_(15)
    scale, offset = scales.float().split(1, dim=-1)
    return levels.sub_(8).float().mul_(scale).add_(offset).flatten(1).to(dtype)


@jit
def as_int32(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.int32))


@jit
def scale_and_offset(pair: tl.tensor) -> tl.tuple:
    """In float32, from a group's two bfloat16 read as one int32."""
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -65536).to(tl.float32, bitcast=True)


@jit
def _dequantize_program(
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: int,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    i, real = tl.arange(0, 16), group < groups
    words = tl.load(weight_q_ptr + group * 16 + i, real).to(tl.int32)
    scale, offset = scale_and_offset(tl.load(as_int32(scales_ptr) + group, real))
    for j in tl.static_range(4):
        # The last bit of the float 2²³ is worth 1. A GPU's own conversion is slow.
        level = (words >> 4 * j & 15 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
        weight = (level * scale + offset).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + group * 64 + 16 * j + i, weight, real)


def dequantize_in_triton(weight_q: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = weight_q.new_empty(len(weight_q), 4 * weight_q.shape[1], dtype=dtype)
    groups = out.numel() // GROUP
    grid = (blocks_needed(groups, _GROUPS_AT_ONCE),)
    launch(_dequantize_program, grid, weight_q, scales, out, groups, GROUPS=_GROUPS_AT_ONCE)
    return out
