"""Weights in int8 with a float32 scale for each row: a row is about `weight_q * scale`.

The scale maps a row's largest magnitude to 127, so nothing is clipped. A row that holds NaN or
infinity gets such a scale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from optpipe.kernels.dispatch import at_compile_time, blocks_needed, jit, launch, tl

BLOCK = 2048

# GPUs convert integers to floats about as slowly as they read them. So each of these takes four
# weights, puts each in the low bits of a float whose last bit is worth 1, and subtracts the rest.
_TO_FLOAT32 = """{
    .reg .b32 biased;
    xor.b32 biased, $4, 0x80808080;
    prmt.b32 $0, biased, 0x4B000000, 0x7650;  sub.f32 $0, $0, 0f4B000080;
    prmt.b32 $1, biased, 0x4B000000, 0x7651;  sub.f32 $1, $1, 0f4B000080;
    prmt.b32 $2, biased, 0x4B000000, 0x7652;  sub.f32 $2, $2, 0f4B000080;
    prmt.b32 $3, biased, 0x4B000000, 0x7653;  sub.f32 $3, $3, 0f4B000080;
}"""
_TO_FLOAT16 = """{
    .reg .b32 biased, rest;
    xor.b32 biased, $2, 0x80808080;
    mov.b32 rest, 0x64806480;
    prmt.b32 $0, biased, 0x64, 0x4140;  sub.f16x2 $0, $0, rest;
    prmt.b32 $1, biased, 0x64, 0x4342;  sub.f16x2 $1, $1, rest;
}"""
# Only 7 bits fit here: 128 + those, less 128, or less 256 if the sign bit is set.
_TO_BFLOAT16 = """{
    .reg .b32 first, second, low, rest, minus_one;
    mov.b32 minus_one, 0xBF80BF80;
    prmt.b32 first, $2, 0x43, 0x4140;
    prmt.b32 second, $2, 0x43, 0x4342;
    and.b32 low, first, 0xFF7FFF7F;  and.b32 rest, first, 0xFF80FF80;
    fma.rn.bf16x2 $0, rest, minus_one, low;
    and.b32 low, second, 0xFF7FFF7F;  and.b32 rest, second, 0xFF80FF80;
    fma.rn.bf16x2 $1, rest, minus_one, low;
}"""


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    weight = weight.float()
    scales = weight.abs().amax(dim=-1).clamp_min(1e-30) / 127  # The floor is for rows of zeros.
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def dequantize(weight_q: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return weight_q.to(dtype).mul_(scales[:, None])


@at_compile_time
def _assembly(dtype: tl.dtype) -> str:
    return {"fp32": _TO_FLOAT32, "fp16": _TO_FLOAT16, "bf16": _TO_BFLOAT16}[dtype.name]


@jit
def to_float(weight_q: tl.tensor, dtype: tl.constexpr, ON_GPU: tl.constexpr) -> tl.tensor:
    """Exactly `weight_q.to(dtype)`, which is all that Triton's interpreter can run."""
    if ON_GPU:
        registers: tl.constexpr = "=f,=f,=f,=f,r" if dtype == tl.float32 else "=r,=r,r"
        floats = tl.inline_asm_elementwise(
            _assembly(dtype), registers, [weight_q], dtype.value, True, 4
        )
    else:
        floats = weight_q.to(dtype)
    return floats


@jit
def _dequantize_program(
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    depth: int,
    BLOCK: tl.constexpr,
    ON_GPU: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # In runs of 8, a warp's stores fill whole sectors.
    k = tl.max_contiguous(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), 8)
    weight_q = tl.load(weight_q_ptr + row * depth + k, k < depth, 0)
    out = to_float(weight_q, tl.float32, ON_GPU) * tl.load(scales_ptr + row)
    tl.store(out_ptr + row * depth + k, out.to(out_ptr.dtype.element_ty), k < depth)


def dequantize_in_triton(weight_q: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out, (width, depth) = weight_q.new_empty(weight_q.shape, dtype=dtype), weight_q.shape
    grid = width, blocks_needed(depth, BLOCK)
    launch(
        _dequantize_program,
        grid,
        weight_q,
        scales,
        out,
        depth,
        BLOCK=BLOCK,
        ON_GPU=weight_q.is_cuda,
    )
    return out
