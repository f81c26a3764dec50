"""A linear layer on int8 weights: (x · weight_qᵀ) · scales + bias.

`x` is [..., depth], `weight_q` [width, depth] and `scales` [width]. The product of `x` and
`weight_q` easily passes float16's range, so it is summed and scaled in float32.

With few rows, the time is that of reading the weights. Sizes are not constants of the programs, so
one binary for each tiling serves every layer.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    Kernel,
    blocks_needed,
    jit,
    launch,
    shared_memory,
    tl,
)
from optpipe.kernels.quant.in_chunks import in_chunks
from optpipe.kernels.quant.int8_weights import dequantize, dequantize_in_triton, to_float

FEW_ROWS = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int = 1
    splits: int = 1
    """Of each step, one for each warp. A narrow tile has no other way to keep them all busy."""

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}x{self.step}"
        return f"triton {size}, {self.warps} warps, {self.stages} stages, {self.splits} splits"

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.columns + 2 * self.rows) * self.step


# Each costs a compilation on first use. scripts/time_int8.py compares them with others.
ONE_ROW_TILING = Tiling(1, 4, 2048, warps=4)
FEW_ROW_TILING = Tiling(FEW_ROWS, 32, 512, warps=4, stages=3, splits=4)
MANY_ROW_TILING = Tiling(32, 32, 256, warps=4, stages=4, splits=4)


def reference(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    # Most CPUs have no fast 16-bit matmul.
    return in_chunks(dequantize, weight_q, x.float() if x.is_cpu else x, scales, bias).to(x.dtype)


def _supports(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> bool:
    layer = (weight_q, scales) if bias is None else (weight_q, scales, bias)
    return (
        x.dtype in FLOAT_DTYPES
        and (x.is_cuda or x.dtype != torch.bfloat16)  # Triton's interpreter gets that wrong.
        and x.shape[-1] == weight_q.shape[1]
        and all(tensor.is_contiguous() and tensor.device == x.device for tensor in layer)
    )


@jit
def _load_scale_and_bias(scales_ptr: tl.tensor, bias_ptr: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Call it before the loop: after it, nothing would hide the wait."""
    bias = tl.load(bias_ptr + column).to(tl.float32) if bias_ptr is not None else 0.0
    return tl.load(scales_ptr + column), bias


@jit
def _load_in_runs(x_ptr: tl.tensor, size: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """[runs, 16]. One load would give a thread half a run, and threads would then have to trade."""
    k = tl.arange(0, STEP // 16)[:, None] * 16 + tl.arange(0, 8)
    halves = tl.join(tl.load(x_ptr + k, k < size, 0.0), tl.load(x_ptr + k + 8, k + 8 < size, 0.0))
    return halves.permute(0, 2, 1).reshape(STEP // 16, 16).to(tl.float32)


@jit
def _one_row_program(
    x_ptr: tl.tensor,
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    depth: int,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ON_GPU: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    read = tl.minimum(column, width - 1)  # Columns past the end are not stored.
    scale, bias = _load_scale_and_bias(scales_ptr, bias_ptr, read)
    k = tl.arange(0, STEP)[None, :]
    weight_q_tile = weight_q_ptr + read.to(tl.int64)[:, None] * depth + k
    # A thread loads a run of 16 weights from each column, and keeps one sum for each.
    total = tl.zeros((COLUMNS, STEP // 16), tl.float32)
    for start in range(0, depth, STEP):
        weight_q = tl.load(
            weight_q_tile + start, k < depth - start, 0, eviction_policy="evict_first"
        )
        x = _load_in_runs(x_ptr + start, depth - start, STEP)
        runs = to_float(weight_q, tl.float32, ON_GPU).reshape(COLUMNS, STEP // 16, 16)
        total += tl.sum(runs * x, 2)
    out = tl.sum(total, 1) * scale + bias
    tl.store(out_ptr + column, out.to(out_ptr.dtype.element_ty), column < width)


@jit(do_not_specialize=["rows"])
def _tile_program(
    x_ptr: tl.tensor,
    weight_q_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: int,
    depth: int,
    rows: int,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ON_GPU: tl.constexpr,
) -> None:
    """Computes the tile transposed: tensor cores take their left operand from registers."""
    # Neighbours share their weights, which come from main memory.
    tile = tl.program_id(0)
    row = (tile % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    column = (tile // tl.cdiv(rows, ROWS) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    read = tl.minimum(column, width - 1)
    scale, bias = _load_scale_and_bias(scales_ptr, bias_ptr, read)
    # A batch of matmuls, which Triton deals out to the warps. A single matmul would run on
    # Hopper's asynchronous instructions, which gave wrong sums of these weights (Triton 3.6).
    k = tl.arange(0, SPLITS)[:, None] * (STEP // SPLITS) + tl.arange(0, STEP // SPLITS)
    total = tl.zeros((SPLITS, COLUMNS, ROWS), tl.float32)
    across, down = tl.expand_dims(k, -2), tl.expand_dims(k, -1)
    weight_q_tile, x_tile = (
        weight_q_ptr + read.to(tl.int64) * depth + across,
        x_ptr + row * depth + down,
    )
    for start in range(0, depth, STEP):
        weight_q = tl.load(weight_q_tile + start, across < depth - start, 0)
        x = tl.load(x_tile + start, (down < depth - start) & (row < rows), 0.0)
        total = tl.dot(to_float(weight_q, x.dtype, ON_GPU), x, total)
    out = tl.sum(total, 0) * scale + bias
    real = (row < rows) & (column < width)
    tl.store(out_ptr + row * width + column, out.to(out_ptr.dtype.element_ty), real)


def in_tiles(
    tiling: Tiling, weight_q: Tensor, x: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    width, depth = weight_q.shape
    out, rows = x.new_empty(*x.shape[:-1], width), x.numel() // depth
    tile = {"rows": rows, "ROWS": tiling.rows, "SPLITS": tiling.splits} if tiling.rows > 1 else {}
    launch(
        _tile_program if tile else _one_row_program,
        (blocks_needed(rows, tiling.rows) * blocks_needed(width, tiling.columns),),
        *(x, weight_q, scales, bias, out, width),
        depth if x.is_cuda else tl.constexpr(depth),  # The interpreter loops only up to constants.
        **tile,
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        ON_GPU=x.is_cuda,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@per_layout
def autotuner(x: Tensor, weight_q: Tensor) -> Autotuner:
    """Each of its candidates takes `weight_q`, `x`, `scales` and `bias`."""
    rows = x.numel() // x.shape[-1]
    tiling = (ONE_ROW_TILING, FEW_ROW_TILING, MANY_ROW_TILING)[(rows > 1) + (rows > FEW_ROWS)]
    is_pipelined = x.itemsize == 2 and x.shape[-1] % 16 == 0
    fits = rows == 1 or (is_pipelined and tiling.shared_bytes <= shared_memory(x.device))
    candidates: dict[str, Candidate] = {}
    if rows > FEW_ROWS or not fits:  # Moving five times the bytes, it needs many rows to win.
        candidates["cublas"] = partial(in_chunks, dequantize_in_triton)
    if fits:
        candidates[str(tiling)] = partial(in_tiles, tiling)
    return Autotuner(f"{x.dtype} by int8 layer {tuple(weight_q.shape)}", rows, candidates)


def _launch(x: Tensor, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_contiguous() or x.data_ptr() % 16:  # Loads are of 16 bytes.
        x = x.clone(memory_format=torch.contiguous_format)
    return autotuner(x, weight_q)(weight_q, x, scales, bias)


int8_linear = Kernel("int8_linear", reference, _supports, _launch)
