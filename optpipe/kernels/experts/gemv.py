"""Expert matmuls for few tokens: a GEMV for each choice, whose time is that of reading weights.

A program reads some columns of several matrices side by side, its slots: an expert's gate and up
halves, or the down matrices of all of a token's experts. So SwiGLU and the weighted sum need no
other launch and no atomics, and narrow experts keep as many loads in flight as a dense layer.

Tiles are [runs, columns, 16 bytes]. A thread loads one run of each column.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.activations import silu
from optpipe.kernels.dispatch import blocks_needed, is_compiled, jit, launch, power_of_two_above, tl
from optpipe.kernels.quant.int4_programs import add_half_groups
from optpipe.kernels.quant.int4_weights import as_int32
from optpipe.kernels.quant.int8_weights import to_float


class Tiling(NamedTuple):
    columns: int
    warps: int

    def __str__(self) -> str:
        return f"gemv {self.columns} columns, {self.warps} warps"


TILINGS = {torch.int8: Tiling(4, warps=4), torch.int16: Tiling(4, warps=2)}
FLOAT_TILING = Tiling(4, warps=8)
"""Each takes 2,048 weights of a column at a step, as the dense GEMVs do."""
MAX_SLOTS = 32


@jit
def _float_sums(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    used: tl.tensor,
    RUNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(row.shape, tl.float32)
    for start in range(0, DEPTH, RUNS * 8):
        k = start + run * 8 + tl.arange(0, 8)[None, None, :]
        real = used & (k < DEPTH)
        weights = tl.load(weight_ptr + row * DEPTH + k, real, 0.0, eviction_policy="evict_first")
        x = tl.load(x_ptr + k, real, 0.0).to(tl.float32)
        total += tl.sum(weights.to(tl.float32) * x, 2, keep_dims=True)
    return total


@jit
def _int8_sums(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    used: tl.tensor,
    RUNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(scales_ptr + row)
    total = tl.zeros(row.shape, tl.float32)
    for start in range(0, DEPTH, RUNS * 16):
        k = start + run * 16 + tl.arange(0, 16)[None, None, :]
        real = used & (k < DEPTH)
        weights = tl.load(weight_ptr + row * DEPTH + k, real, 0, eviction_policy="evict_first")
        # One load would give a thread half a run of x, and threads would then have to trade.
        half = start + run * 16 + tl.arange(0, 8)[None, None, :]
        low = tl.load(x_ptr + half, used & (half < DEPTH), 0.0)
        high = tl.load(x_ptr + half + 8, used & (half + 8 < DEPTH), 0.0)
        x = tl.join(low, high).permute(0, 1, 3, 2).reshape(k.shape).to(tl.float32)
        total += tl.sum(to_float(weights, tl.float32, is_compiled()) * x, 2, keep_dims=True)
    return total * scale


@jit
def _int4_sums(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: tl.tensor,
    run: tl.tensor,
    used: tl.tensor,
    RUNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A run is half a group."""
    GROUPS: tl.constexpr = DEPTH // 64
    total = tl.zeros(row.shape, tl.float32)
    for start in range(0, 2 * GROUPS, RUNS):
        half = start + run
        real = used & (half < 2 * GROUPS)
        word = row * (GROUPS * 8) + half * 4 + tl.arange(0, 4)[None, None, :]
        words = tl.load(as_int32(weight_ptr) + word, real, 0, eviction_policy="evict_first")
        pairs = tl.load(as_int32(scales_ptr) + row * GROUPS + half // 2, real, 0)
        x_tile = x_ptr + (half // 2 * 64 + half % 2 * 8 + tl.arange(0, 8)[None, None, :])
        total = add_half_groups(total, words, pairs, x_tile, real)
    return total


@jit(do_not_specialize=["rows"])
def _gemv_program(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    SLOTS: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """RUNS is for each slot. WIDTH and `rows` are the result's."""
    # Neighbours take the same columns, so that tokens which share an expert meet in the L2 cache.
    out_row = (tl.program_id(0) % rows).to(tl.int64)
    column = tl.program_id(0) // rows * COLUMNS + tl.arange(0, COLUMNS)
    thread = tl.arange(0, SLOTS * RUNS)[:, None, None]
    slot, run = thread // RUNS, thread % RUNS
    if shares_ptr is not None:
        used = slot < TOP_K
        choice = out_row * TOP_K + tl.minimum(slot, TOP_K - 1)
        share = tl.load(shares_ptr + choice).to(tl.float32)
        first = tl.minimum(tl.maximum(tl.load(chosen_ptr + choice), 0), EXPERTS - 1) * WIDTH
        x_row = x_ptr + choice * DEPTH
    else:
        used = slot < SLOTS
        expert = tl.minimum(tl.maximum(tl.load(chosen_ptr + out_row), 0), EXPERTS - 1)
        first = (expert * SLOTS + slot) * WIDTH
        x_row = x_ptr + out_row // TOP_K * DEPTH
    row = first + tl.minimum(column, WIDTH - 1)[None, :, None]  # Those past the end are not stored.
    if weight_ptr.dtype.element_ty == tl.int8:
        sums = _int8_sums(x_row, weight_ptr, scales_ptr, row, run, used, RUNS, DEPTH)
    elif weight_ptr.dtype.element_ty == tl.int16:
        sums = _int4_sums(x_row, weight_ptr, scales_ptr, row, run, used, RUNS, DEPTH)
    else:
        sums = _float_sums(x_row, weight_ptr, row, run, used, RUNS, DEPTH)
    if shares_ptr is not None:
        out = tl.sum(sums * share, 0)
    elif SWIGLU:
        out = silu(tl.sum(tl.where(slot == 0, sums, 0), 0)) * tl.sum(tl.where(slot > 0, sums, 0), 0)
    else:
        out = tl.sum(sums, 0)
    out = out.reshape(COLUMNS).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_row * WIDTH + column, out, column < WIDTH)


def by_choice(
    tiling: Tiling,
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Tensor:
    (tokens, top_k), width = chosen.shape, weight.shape[1] // (1 + swiglu)
    out = x.new_empty((tokens, top_k, width) if shares is None else (tokens, width))
    slots, rows = 1 + swiglu if shares is None else power_of_two_above(top_k), out.numel() // width
    launch(
        _gemv_program,
        (rows * blocks_needed(width, tiling.columns),),
        *(x, weight, scales, chosen, shares, out, rows),
        EXPERTS=len(weight),
        TOP_K=top_k,
        WIDTH=width,
        DEPTH=x.shape[-1],
        SWIGLU=swiglu,
        SLOTS=slots,
        RUNS=32 * tiling.warps // slots,
        COLUMNS=tiling.columns,
        num_warps=tiling.warps,
        num_stages=1,
    )
    return out
