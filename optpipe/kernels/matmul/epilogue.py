"""What follows a matmul: broadcast sums and multiplications, activations, and a new layout.

A product has four axes here: batch, row, group and place, where a column is a place in a group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import (
    at_compile_time,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)

BATCH, ROW, GROUP, PLACE = range(4)
VECTOR = 8  # 16-bit elements in the widest store.
RUN = 64  # Elements that are read, and written, side by side: a cache line.
TILE = 4096

BINARY: dict[str, Callable[..., Tensor]] = {"add": torch.add, "mul": torch.mul}
UNARY: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
STEP_NAMES = (*BINARY, *UNARY)


def reference(
    a: Tensor, b: Tensor, operands: list[Tensor], steps: str, group_size: int, order: list[int]
) -> Tensor:
    """Each of the `steps` in BINARY takes the next operand. A `group_size` splits the columns."""
    product, remaining = a @ b, iter(operands)
    for step in steps.split():
        product = BINARY[step](product, next(remaining)) if step in BINARY else UNARY[step](product)
    return (product.unflatten(-1, (-1, group_size)) if group_size else product).permute(*order)


@dataclass(frozen=True)
class Layout:
    """Where the elements of a product go."""

    shape: tuple[int, ...]
    """Of the result, which is dense."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """By axis, as `sizes` are."""
    order: tuple[int, ...]
    """The axes, from the outermost."""

    @property
    def inner(self) -> int:
        return next((axis for axis in reversed(self.order) if self.sizes[axis] > 1), PLACE)


@lru_cache(1024)
def _layout_of(shape: tuple[int, ...], group_size: int, order: tuple[int, ...]) -> Layout:
    *batches, rows, columns = shape
    size = group_size or columns
    sizes = math.prod(batches), rows, columns // size, size
    present = [*([BATCH] if batches else []), ROW, *([GROUP] if group_size else []), PLACE]
    axes = [present[dim] for dim in order]
    result = tuple(sizes[axis] for axis in axes)
    if not batches:
        axes.insert(axes.index(ROW), BATCH)
    if not group_size:
        axes.insert(axes.index(PLACE), GROUP)
    strides = [math.prod(sizes[a] for a in axes[axes.index(axis) + 1 :]) for axis in range(4)]
    return Layout(result, sizes, tuple(strides), tuple(axes))


class Epilogue:
    """The arguments of `reference`, as our programs take them for a product of this shape.

    It keeps only the layout of `operands`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        operands: Sequence[Tensor],
        steps: str,
        group_size: int,
        order: Sequence[int],
        may_stack: bool,
    ) -> None:
        self.layout = layout = _layout_of(shape, group_size, tuple(order))
        batches, rows, *columns = layout.sizes
        strides = [_broadcast_strides(operand, shape) for operand in operands]
        is_stacked = layout.order.index(ROW) == layout.order.index(BATCH) + 1
        if may_stack and is_stacked and all(batch == rows * row for batch, row, _ in strides):
            # The batches become rows, so that short sequences share tiles.
            self.layout = layout = replace(layout, sizes=(1, batches * rows, *columns))
        # Triton takes no text among constants: a step is its number and its operand's.
        numbers = iter(range(len(operands)))
        numbered_steps = tuple(
            (STEP_NAMES.index(step), n := next(numbers), *strides[n][1:])
            if step in BINARY
            else (STEP_NAMES.index(step),)
            for step in steps.split()
        )
        self.description = f"{steps or 'no steps'} with strides {[s[1:] for s in strides]}"
        self.arguments: dict[str, Any] = {
            "operand_strides": tuple(batch for batch, _, _ in strides),
            "batches": layout.sizes[BATCH],
            "rows": layout.sizes[ROW],
            **dict(zip(STRIDE_NAMES, layout.strides, strict=True)),
            "STEPS": numbered_steps,
            "GROUPS": layout.sizes[GROUP],
            "GROUP_SIZE": layout.sizes[PLACE],
            "INNER": layout.inner,
            "ALIGN": math.gcd(layout.sizes[layout.inner], VECTOR),
        }


def _broadcast_strides(operand: Tensor, shape: tuple[int, ...]) -> tuple[int, int, int]:
    pairs = zip(operand.shape, operand.stride(), strict=True)
    *_, batch, row, column = 0, 0, 0, *(stride if size > 1 else 0 for size, stride in pairs)
    if operand.shape == shape and math.prod(shape[:-1]) == 1:
        batch = operand.stride(-2)  # As with more rows, so that one row needs no new program.
    return batch, row if shape[-2] > 1 else batch, column


STRIDE_NAMES = "batch_stride", "row_stride", "group_stride", "place_stride"
# Triton would build a program for each size that is 1, a multiple of 16, or neither.
# It learns the alignment that matters from `locate` instead.
VARYING = ["batches", "rows", *STRIDE_NAMES]


@jit
def locate(
    index: tl.tensor, size: int, stride: int, IS_INNER: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """Offsets along one axis of the result, and which exist, with what makes stores vectors."""
    inside = index < size
    if IS_INNER:
        offset = index
        inside = tl.max_constancy(inside, ALIGN)
    else:
        offset = tl.multiple_of(index * stride, ALIGN)
    return offset, inside


@at_compile_time
def _is_step(number: int, name: str) -> bool:
    return STEP_NAMES[number] == name


@jit
def apply_steps(
    x: tl.tensor,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    real_row: tl.tensor,
    real_column: tl.tensor,
    operands: tl.tuple,
    operand_strides: tl.tuple,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """`x` is a float32 tile of rows by columns. `batch` is one number, or one for each row."""
    for n in tl.static_range(len(STEPS)):
        if _is_step(STEPS[n][0], "relu"):
            x = tl.where(x < 0, 0.0, x)  # A maximum would hide NaN.
        elif _is_step(STEPS[n][0], "silu"):
            x *= tl.sigmoid(x)
        elif _is_step(STEPS[n][0], "gelu"):
            x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        elif _is_step(STEPS[n][0], "gelu_tanh"):
            x *= tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        else:
            start = operands[STEPS[n][1]] + batch * operand_strides[STEPS[n][1]]
            y = _load_operand(start, row, column, real_row, real_column, STEPS[n][2], STEPS[n][3])
            x = x + y if _is_step(STEPS[n][0], "add") else x * y
    return x


@jit
def _load_operand(
    start: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    real_row: tl.tensor,
    real_column: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
) -> tl.tensor:
    # A vector is loaded as one: in two dimensions, each thread would load it for every element.
    if COLUMN_STRIDE == 0:
        operand = tl.load(start + row * ROW_STRIDE, real_row)[:, None]
    elif ROW_STRIDE == 0 and len(start.shape) == 0:
        operand = tl.load(start + column * COLUMN_STRIDE, real_column)[None, :]
    else:
        place = (start + row * ROW_STRIDE)[:, None] + column[None, :] * COLUMN_STRIDE
        operand = tl.load(place, real_row[:, None] & real_column[None, :])
    return operand.to(tl.float32)


@jit
def _permute(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return x.permute(ORDER[0], ORDER[1], ORDER[2], ORDER[3])


@jit(do_not_specialize=VARYING)
def _epilogue_program(
    product_ptr: tl.tensor,
    out_ptr: tl.tensor,
    operands: tl.tuple,
    operand_strides: tl.tuple,
    batches: int,
    rows: int,
    batch_stride: int,
    row_stride: int,
    group_stride: int,
    place_stride: int,
    STEPS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INNER: tl.constexpr,
    ALIGN: tl.constexpr,
    ORDER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # The product's end is the likeliest to be in the cache still.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    tl.assume(tile >= 0)
    tl.assume(rows > 0)
    first_place = tile % tl.cdiv(GROUP_SIZE, TILE[3]) * TILE[3]
    tile //= tl.cdiv(GROUP_SIZE, TILE[3])
    first_group = tile % tl.cdiv(GROUPS, TILE[2]) * TILE[2]
    tile //= tl.cdiv(GROUPS, TILE[2])
    first_row = tile % tl.cdiv(rows, TILE[1]) * TILE[1]
    first_batch = tile // tl.cdiv(rows, TILE[1]) * TILE[0]

    down, across = tl.arange(0, TILE[0] * TILE[1]), tl.arange(0, TILE[2] * TILE[3])
    batch, row = first_batch + down // TILE[1], first_row + down % TILE[1]
    group, place = first_group + across // TILE[3], first_place + across % TILE[3]
    column = group * GROUP_SIZE + place
    real_row = (batch < batches) & (row < rows)
    real_column = (group < GROUPS) & (place < GROUP_SIZE)
    source = product_ptr + (batch * rows + row)[:, None] * (GROUPS * GROUP_SIZE) + column[None, :]
    x = tl.load(source, real_row[:, None] & real_column[None, :], eviction_policy="evict_first")
    x = apply_steps(
        x.to(tl.float32),
        batch,
        row,
        column,
        real_row,
        real_column,
        operands,
        operand_strides,
        STEPS,
    )

    b, real_b = locate(
        first_batch + tl.arange(0, TILE[0]), batches, batch_stride, INNER == 0, ALIGN
    )
    r, real_r = locate(first_row + tl.arange(0, TILE[1]), rows, row_stride, INNER == 1, ALIGN)
    g, real_g = locate(first_group + tl.arange(0, TILE[2]), GROUPS, group_stride, INNER == 2, ALIGN)
    p, real_p = locate(
        first_place + tl.arange(0, TILE[3]), GROUP_SIZE, place_stride, INNER == 3, ALIGN
    )
    offset = b[:, None, None, None] + r[None, :, None, None] + g[None, None, :, None] + p
    real = (
        real_b[:, None, None, None] & real_r[None, :, None, None] & real_g[None, None, :, None]
    ) & real_p
    out = x.to(out_ptr.dtype.element_ty).reshape(offset.shape)
    # In the result's order, neighbouring threads store to neighbouring addresses.
    tl.store(out_ptr + _permute(offset, ORDER), _permute(out, ORDER), _permute(real, ORDER))


@lru_cache(1024)
def _tile_for(layout: Layout) -> tuple[int, ...]:
    """Whole runs of both the product and the result. Sizes that vary by call play no part."""
    limits = [2 * VECTOR, TILE, *map(power_of_two_above, layout.sizes[GROUP:])]
    tile = [1, 1, 1, 1]
    for order in ((BATCH, ROW, GROUP, PLACE), layout.order):
        wanted = RUN
        for axis in reversed(order):
            tile[axis] = max(tile[axis], min(limits[axis], wanted))
            wanted = max(wanted // tile[axis], 1)
    for axis in (PLACE, ROW):
        tile[axis] = min(tile[axis] * max(TILE // math.prod(tile), 1), limits[axis])
    return tuple(tile)


def after_library(epilogue: Epilogue, b: Tensor, a: Tensor, operands: list[Tensor]) -> Tensor:
    """The library's matmul, and then the epilogue as a kernel of its own."""
    product, layout = (a @ b).contiguous(), epilogue.layout
    out = product.new_empty(layout.shape)
    tile = _tile_for(layout)
    grid = (math.prod(map(blocks_needed, layout.sizes, tile)),)
    launch(
        _epilogue_program,
        grid,
        *(product, out, tuple(operands)),
        **epilogue.arguments,
        ORDER=layout.order,
        TILE=tile,
    )
    return out
