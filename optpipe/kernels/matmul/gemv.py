"""GEMV: a 16-bit linear layer on a single row, whose time is that of reading the weight."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.autotune import Autotuner, per_layout
from optpipe.kernels.dispatch import Kernel, blocks_needed, jit, launch, tl

COLUMNS, STEP, WARPS = 4, 2048, 8


def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


def _supports(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        x.numel() == x.shape[-1] == weight.shape[1]
        and x.dtype in (torch.float16, torch.bfloat16)
        and all(t.is_contiguous() and (t.dtype, t.device) == (x.dtype, x.device) for t in tensors)
    )


@jit
def _gemv_program(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    depth: int,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    read = tl.minimum(column, width - 1)  # Columns past the end are not stored.
    bias = tl.load(bias_ptr + read).to(tl.float32) if bias_ptr is not None else 0.0
    k = tl.arange(0, STEP)[None, :]
    weight_tile = weight_ptr + read.to(tl.int64)[:, None] * depth + k
    # A thread loads a run of 8 weights from each column, and keeps one sum for each.
    total = tl.zeros((COLUMNS, STEP // 8), tl.float32)
    for start in range(0, depth, STEP):
        weights = tl.load(weight_tile + start, k < depth - start, 0, eviction_policy="evict_first")
        x = tl.load(x_ptr + start + k, k < depth - start, 0).to(tl.float32)
        total += tl.sum((weights.to(tl.float32) * x).reshape(COLUMNS, STEP // 8, 8), 2)
    out = tl.sum(total, 1) + bias
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), column < width)


def in_triton(weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    width, depth = weight.shape
    out = x.new_empty(*x.shape[:-1], width)
    launch(
        _gemv_program,
        (blocks_needed(width, COLUMNS),),
        *(x, weight, bias, out, width),
        depth if x.is_cuda else tl.constexpr(depth),  # The interpreter loops only up to constants.
        COLUMNS=COLUMNS,
        STEP=STEP,
        num_warps=WARPS,
        num_stages=1,
    )
    return out


@per_layout
def autotuner(weight: Tensor) -> Autotuner:
    candidates = {"cublas": lambda weight, x, bias: reference(x, weight, bias), "triton": in_triton}
    return Autotuner(f"one row by {weight.dtype} layer {tuple(weight.shape)}", 1, candidates)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return autotuner(weight)(weight, x, bias)


gemv = Kernel("gemv", reference, _supports, _launch)
