"""Expert matmuls for many tokens: choices are grouped by expert, into tiles for tensor cores.

The grid has room for any routing, so the host reads nothing and a graph can record it. Quantized
weights are converted a tile at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.activations import silu
from optpipe.kernels.dispatch import blocks_needed, is_compiled, jit, launch, tl
from optpipe.kernels.quant.int4_weights import GROUP, as_int32, scale_and_offset
from optpipe.kernels.quant.int8_weights import to_float


class Tiling(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}x{self.step}"
        return f"grouped {size}, {self.warps} warps, {self.stages} stages"


TILINGS = (
    Tiling(16, 64, 128, warps=4, stages=4),
    Tiling(64, 128, 64, warps=8, stages=3),
    Tiling(128, 128, 64, warps=8, stages=3),
)
FLOAT32_TILING = Tiling(16, 64, GROUP, warps=4, stages=2)
_CHOICES_AT_ONCE = 1024


@jit
def _experts_of(
    chosen_ptr: tl.tensor, choice: tl.tensor, choices: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """EXPERTS past the last choice."""
    expert = tl.minimum(tl.maximum(tl.load(chosen_ptr + choice, choice < choices), 0), EXPERTS - 1)
    return tl.where(choice < choices, expert.to(tl.int32), EXPERTS)


@jit(do_not_specialize=["choices"])
def _group_program(
    chosen_ptr: tl.tensor,
    table_ptr: tl.tensor,
    choices: int,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's choices in its tiles of the table, and fills the rest of those with -1.

    Its first tile is (choices of earlier experts) // ROWS + its number. That leaves every expert
    enough tiles, and no program waits for another.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = 0
    for start in range(0, choices, BLOCK):
        experts = _experts_of(chosen_ptr, start + lane, choices, EXPERTS)
        earlier += tl.sum((experts < expert).to(tl.int32))
    first, count = (earlier // ROWS + expert) * ROWS, 0
    for start in range(0, choices, BLOCK):
        own = (_experts_of(chosen_ptr, start + lane, choices, EXPERTS) == expert).to(tl.int32)
        tl.store(table_ptr + first + count + tl.cumsum(own) - 1, start + lane, own > 0)
        count += tl.sum(own)
    end = ((earlier + count) // ROWS + expert + 1) * ROWS
    spare = first + count + tl.arange(0, 2 * ROWS)
    tl.store(table_ptr + spare, -1, spare < end)


@jit
def _nibble(
    words: tl.tensor, J: tl.constexpr, scale: tl.tensor, offset: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    # The last bit of the float 2²³ is worth 1. A GPU's own conversion is slow.
    raised = (words.to(tl.int32) >> 4 * J & 15 | 0x4B000000).to(tl.float32, bitcast=True)
    return ((raised - (2.0**23 + 8)) * scale + offset).to(dtype)


@jit
def _int4_tile(
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[columns, STEP] weights, from `start` along each row."""
    group = start // 64 + tl.arange(0, STEP // 64)[None, :, None]
    real, place = group < DEPTH // 64, row[:, None, None] * (DEPTH // 64) + group
    words = tl.load(weight_ptr + place * 16 + tl.arange(0, 16)[None, None, :], real, 0)
    scale, offset = scale_and_offset(tl.load(as_int32(scales_ptr) + place, real, 0))
    # Joined and not broadcast, a word's four weights stay with the thread that loaded it.
    even = tl.join(_nibble(words, 0, scale, offset, dtype), _nibble(words, 2, scale, offset, dtype))
    odd = tl.join(_nibble(words, 1, scale, offset, dtype), _nibble(words, 3, scale, offset, dtype))
    return tl.join(even, odd).permute(0, 1, 3, 4, 2).reshape(row.shape[0], STEP)


@jit
def _grouped_program(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SWIGLU: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """WIDTH is the result's. For SwiGLU, a tile's columns are gate and up in turn."""
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    HALVES: tl.constexpr = 2 if SWIGLU else 1
    BLOCKS: tl.constexpr = (WIDTH * HALVES + COLUMNS - 1) // COLUMNS
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    leader = tl.load(table_ptr + tile * ROWS)
    if leader < 0:
        return
    expert = tl.minimum(tl.maximum(tl.load(chosen_ptr + leader), 0), EXPERTS - 1)
    listed = tl.load(table_ptr + tile * ROWS + tl.arange(0, ROWS))
    choice = tl.where(listed < 0, leader, listed).to(tl.int64)  # Spare rows are not stored.
    x_row = choice if shares_ptr is not None else choice // TOP_K
    inner = block * COLUMNS + tl.arange(0, COLUMNS)
    if SWIGLU:
        inner = inner % 2 * WIDTH + inner // 2
    row = expert * (HALVES * WIDTH) + inner
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        x = tl.load(x_ptr + x_row[:, None] * DEPTH + k, k < DEPTH, 0.0)
        real = (inner < HALVES * WIDTH)[:, None] & (k < DEPTH)
        if weight_ptr.dtype.element_ty == tl.int16:
            read = tl.minimum(row, (expert + 1) * (HALVES * WIDTH) - 1)
            weights = _int4_tile(weight_ptr, scales_ptr, read, start, dtype, DEPTH, STEP)
        elif weight_ptr.dtype.element_ty == tl.int8:
            weight_q = tl.load(weight_ptr + row[:, None] * DEPTH + k, real, 0)
            weights = to_float(weight_q, dtype, is_compiled())
        elif TRANSPOSED:
            line = (expert * DEPTH + k) * (HALVES * WIDTH)
            weights = tl.load(weight_ptr + line + inner[:, None], real, 0.0)
        else:
            weights = tl.load(weight_ptr + row[:, None] * DEPTH + k, real, 0.0)
        # As the left operand, converted weights gave wrong sums on Hopper (see int8_linear.py).
        total = tl.dot(x, weights.trans(), total, input_precision="ieee")
    if weight_ptr.dtype.element_ty == tl.int8:
        total *= tl.load(scales_ptr + row, inner < HALVES * WIDTH, 0.0)[None, :]
    if shares_ptr is not None:
        total *= tl.load(shares_ptr + choice).to(tl.float32)[:, None]
    if SWIGLU:
        gate, up = total.reshape(ROWS, COLUMNS // 2, 2).split()
        out = silu(gate) * up
    else:
        out = total
    column = block * (COLUMNS // HALVES) + tl.arange(0, COLUMNS // HALVES)[None, :]
    stored = (listed >= 0)[:, None] & (column < WIDTH)
    tl.store(out_ptr + choice[:, None] * WIDTH + column, out.to(dtype), stored)


def by_expert(
    tiling: Tiling,
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    chosen: Tensor,
    shares: Tensor | None,
    swiglu: bool,
) -> Tensor:
    (experts, outputs, _), choices = weight.shape, chosen.numel()
    tiles = choices // tiling.rows + experts
    table = chosen.new_empty(tiles * tiling.rows, dtype=torch.int32)
    sizes = {"EXPERTS": experts, "ROWS": tiling.rows}
    count = choices if x.is_cuda else tl.constexpr(choices)  # The interpreter loops to constants.
    launch(_group_program, (experts,), chosen, table, count, **sizes, BLOCK=_CHOICES_AT_ONCE)
    out = x.new_empty(*chosen.shape, outputs // (1 + swiglu))
    launch(
        _grouped_program,
        (tiles * blocks_needed(outputs, tiling.columns),),
        *(x, weight, scales, chosen, shares, table, out),
        **sizes,
        TOP_K=chosen.shape[1],
        WIDTH=out.shape[-1],
        DEPTH=x.shape[-1],
        SWIGLU=swiglu,
        TRANSPOSED=not weight.is_contiguous(),
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out if shares is None else out.sum(1)
