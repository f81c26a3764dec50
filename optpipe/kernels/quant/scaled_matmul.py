"""fp8 matmuls in Triton, for what the library's cannot do: split-K partials, and GELU into fp8.

Arguments are as `scaled_linear`'s. Each function uses the library wherever that is faster.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.activations import tanh_gelu
from optpipe.kernels.autotune import Autotuner, Candidate, per_layout
from optpipe.kernels.dispatch import (
    blocks_needed,
    jit,
    launch,
    or_else,
    shared_memory,
    tl,
    why_no_triton,
)
from optpipe.kernels.matmul import persistent
from optpipe.kernels.matmul.split_k import Partials, can_split
from optpipe.kernels.quant.fp8_rows import (
    Fp8Rows,
    bounding_scale,
    empty_rows,
    largest_of_layer,
    triton_can_store,
)
from optpipe.kernels.quant.quantize_rows import gelu_fp8
from optpipe.kernels.quant.scaled_linear import WIDTH_MULTIPLE, scaled_linear

STEP = 128


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    tail: int = 0
    """More columns, since a tile's sizes are powers of two: 128 + 16 divides DiT's widths."""
    splits: int = 1

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.columns + self.tail}, {self.splits} splits"


PART_TILINGS = (
    Tiling(64, 128, warps=4, stages=6),
    Tiling(128, 128, warps=8, stages=6),
    Tiling(128, 128, warps=8, stages=4, splits=3),
)
GELU_TILINGS = (Tiling(128, 128, warps=8, stages=3), Tiling(128, 128, warps=8, stages=4, tail=16))


@jit
def _store_columns(
    total: tl.tensor,
    column: tl.tensor,
    by_row: tl.tuple,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    part: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    real_row, x_scale, out_rows, out_scale = by_row
    real = column < WIDTH
    out = total * x_scale[:, None] * tl.load(weight_scale_ptr + column, real, 0.0)[None, :]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column, real & (part == 0), 0.0).to(tl.float32)[None, :]
    if out_rows.dtype.element_ty == tl.float8e4nv:
        out = tanh_gelu(out, ROUGH=True) * (1.0 / out_scale)[:, None]
    place = out_rows[:, None] + column[None, :]
    tl.store(place, out.to(place.dtype.element_ty), real_row[:, None] & real[None, :])


@jit(do_not_specialize=["rows"])
def _scaled_program(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Neighbours share their weights, which come from main memory.
    tile = tl.program_id(0)
    row = tile % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)
    part = tile // tl.cdiv(rows, ROWS) % SPLITS
    first_column = tile // tl.cdiv(rows, ROWS) // SPLITS * (COLUMNS + TAIL)
    real_row = row < rows
    x_scale = tl.load(x_scale_ptr + row, real_row, 0.0)

    # Rows and columns past the end read real ones, and are not stored.
    k = part * (DEPTH // SPLITS) + tl.arange(0, STEP)
    x_tile = x_ptr + tl.minimum(row, rows - 1)[:, None] * DEPTH + k[None, :]
    column = first_column + tl.arange(0, COLUMNS)
    weight_tile = weight_ptr + (column % WIDTH)[None, :] * DEPTH + k[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TAIL > 0:
        tail_column = first_column + COLUMNS + tl.arange(0, TAIL)
        tail_tile = weight_ptr + (tail_column % WIDTH)[None, :] * DEPTH + k[:, None]
        tail_total = tl.zeros((ROWS, TAIL), tl.float32)
    for start in range(0, DEPTH // SPLITS, STEP):
        x = tl.load(x_tile + start)
        total = tl.dot(x, tl.load(weight_tile + start), total)
        if TAIL > 0:
            tail_total = tl.dot(x, tl.load(tail_tile + start), tail_total)

    out_scale = tl.full((ROWS,), 1.0, tl.float32)
    if out_scale_ptr is not None:
        out_scale = bounding_scale(x_scale, largest_of_layer(weight_scale_ptr, bias_ptr, WIDTH))
        tl.store(out_scale_ptr + row, out_scale, real_row & (first_column == 0))
    out_rows = out_ptr + (row * SPLITS + part) * WIDTH
    by_row = real_row, x_scale, out_rows, out_scale
    _store_columns(total, column, by_row, weight_scale_ptr, bias_ptr, part, WIDTH)
    if TAIL > 0:
        _store_columns(tail_total, tail_column, by_row, weight_scale_ptr, bias_ptr, part, WIDTH)


def _launch(
    tiling: Tiling, outputs: Any, weight_q: Tensor, x: Fp8Rows, *scales_and_bias: Any
) -> None:
    rows, (width, depth) = x.scales.numel(), weight_q.shape
    across = blocks_needed(width, tiling.columns + tiling.tail)
    launch(
        _scaled_program,
        (blocks_needed(rows, tiling.rows) * tiling.splits * across,),
        *(x.values, x.scales, weight_q, *scales_and_bias, *outputs, rows),
        WIDTH=width,
        DEPTH=depth,
        SPLITS=tiling.splits,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        TAIL=tiling.tail,
        STEP=STEP,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _library_partials(
    weight_q: Tensor, x: Fp8Rows, scales: Tensor, bias: Tensor | None
) -> Partials:
    return Partials(scaled_linear(x, weight_q, scales, bias))


def _triton_partials(tiling: Tiling, weight_q: Tensor, x: Fp8Rows, *rest: Any) -> Partials:
    out = weight_q.new_empty(*x.scales.shape, tiling.splits * len(weight_q), dtype=x.dtype)
    _launch(tiling, (out, None), weight_q, x, *rest)
    return Partials(out)


def _library_gelu(weight_q: Tensor, x: Fp8Rows, *rest: Any) -> Fp8Rows:
    out_fp8, out_scales = gelu_fp8(_library_partials(weight_q, x, *rest).sums)
    return Fp8Rows(out_fp8, out_scales, x.dtype)


def _triton_gelu(tiling: Tiling, weight_q: Tensor, x: Fp8Rows, *rest: Any) -> Fp8Rows:
    outputs = empty_rows((*x.scales.shape, len(weight_q)), weight_q.device)
    _launch(tiling, outputs, weight_q, x, *rest)
    return Fp8Rows(*outputs, x.dtype)


def _fits(tiling: Tiling, weight_q: Tensor, x: Fp8Rows, *vectors: Tensor | None) -> bool:
    rows, (width, depth) = x.scales.numel(), weight_q.shape
    stage = (tiling.rows + tiling.columns + tiling.tail) * STEP
    return (
        triton_can_store(weight_q)
        and all(t is None or t.is_contiguous() for t in (weight_q, x.values, x.scales, *vectors))
        and width % WIDTH_MULTIPLE == depth % (tiling.splits * STEP) == 0
        and rows > 0
        and max(rows, width) * max(width * tiling.splits, depth) < 2**31
        and (tiling.splits == 1 or can_split(rows, weight_q, tiling.splits))
        and tiling.stages * stage < shared_memory(weight_q.device)
    )


@per_layout
def autotuner(with_gelu: bool, weight_q: Tensor, x: Fp8Rows, *rest: Any) -> Autotuner:
    library, ours = (
        (_library_gelu, _triton_gelu) if with_gelu else (_library_partials, _triton_partials)
    )
    candidates: dict[str, Candidate] = {"cublas": library}
    for tiling in GELU_TILINGS if with_gelu else PART_TILINGS:
        if _fits(tiling, weight_q, x, *rest):
            candidates[str(tiling)] = partial(ours, tiling)
    site = f"fp8 layer {tuple(weight_q.shape)} into {'GELU' if with_gelu else x.dtype}"
    return Autotuner(site, x.scales.numel(), candidates)


def _run(with_gelu: bool, weight_q: Tensor, *rest: Any) -> Any:
    library = _library_gelu if with_gelu else _library_partials
    if torch.compiler.is_compiling() or why_no_triton(weight_q.device):
        return library(weight_q, *rest)
    return or_else("fp8 matmul", autotuner(with_gelu, weight_q, *rest), library, weight_q, *rest)


def scaled_split_k(x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None) -> Partials:
    return _run(False, weight_q, x, scales, bias)


def scaled_gelu(
    x: Fp8Rows, weight_q: Tensor, scales: Tensor, bias: Tensor | None, autotune: bool = True
) -> Fp8Rows:
    """A layer and its tanh GELU. Both `x` and the weight must have been quantized by length."""
    arguments = weight_q, x, scales, bias
    if persistent.suits(x.values, weight_q):
        return or_else("fp8 matmul", persistent.launch_scaled_gelu, _library_gelu, *arguments)
    return _run(True, *arguments) if autotune else _library_gelu(*arguments)
