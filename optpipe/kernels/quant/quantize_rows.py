"""Quantizing rows to fp8 in one pass, as they are or through an activation."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.activations import tanh_gelu
from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, jit, launch, power_of_two_above, tl
from optpipe.kernels.quant.fp8_rows import empty_rows, quantize, store_scale, triton_can_store

MAX_WIDTH = 32768  # A row must fit in one program's registers.
COLUMNS_PER_WARP = 512


def _reference(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(x)


def _gelu_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(functional.gelu(x.float(), approximate="tanh"))


def _swiglu_reference(x: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(functional.silu(x.float()) * up.float())


def plain_gelu_beside(left: Tensor, x: Tensor) -> Tensor:
    return torch.cat([left, functional.gelu(x, approximate="tanh")], -1)


def _beside_reference(left: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(plain_gelu_beside(left.float(), x.float()))


def plain_swiglu_beside(left: Tensor, x: Tensor, up: Tensor) -> Tensor:
    return torch.cat([left, functional.silu(x) * up], -1)


def _swiglu_beside_reference(left: Tensor, x: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(plain_swiglu_beside(left.float(), x.float(), up.float()))


def _beside_supports(left: Tensor, x: Tensor, up: Tensor | None = None) -> bool:
    fits = left.shape[-1] + x.shape[-1] <= MAX_WIDTH and left.shape[:-1] == x.shape[:-1]
    return fits and _supports(left) and _supports(x, up)


def _supports(x: Tensor, up: Tensor | None = None) -> bool:
    given = [x] if up is None else [x, up]
    return (
        x.shape[-1] <= MAX_WIDTH
        and triton_can_store(x)
        and all(t.dtype in FLOAT_DTYPES and t.shape == x.shape and t.stride(-1) == 1 for t in given)
    )


@jit
def _load_activated(
    x_row: tl.tensor,
    up_row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    x = tl.load(x_row + column, column < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "gelu":
        x = tanh_gelu(x)
    if ACTIVATION == "swiglu":
        x *= tl.sigmoid(x) * tl.load(up_row + column, column < WIDTH, 0.0).to(tl.float32)
    return x


@jit
def _quantize_rows_program(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    left_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_stride: int,
    up_stride: int,
    LEFT: tl.constexpr,
    LEFT_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_row, up_row = x_ptr + row * x_stride, up_ptr + row * up_stride
    values_row = values_ptr + row * (LEFT + WIDTH) + LEFT

    # Blocks are powers of two. Two of them cover DiT's 4,608 columns, where one would need 8,192.
    head_column = tl.arange(0, HEAD)
    head = _load_activated(x_row, up_row, head_column, WIDTH, ACTIVATION)
    if TAIL > 0:
        tail_column = HEAD + tl.arange(0, TAIL)
        tail = _load_activated(x_row, up_row, tail_column, WIDTH, ACTIVATION)
    if LEFT > 0:
        left_column = tl.arange(0, LEFT_BLOCK)
        left = _load_activated(left_ptr + row * LEFT, up_row, left_column, LEFT, "none")
    largest = tl.max(tl.abs(head))
    if LEFT > 0:
        largest = tl.maximum(largest, tl.max(tl.abs(left)))
    if TAIL > 0:
        largest = tl.maximum(largest, tl.max(tl.abs(tail)))

    factor = store_scale(scales_ptr + row, largest)
    tl.store(values_row + head_column, (head * factor).to(tl.float8e4nv))
    if TAIL > 0:
        tl.store(values_row + tail_column, (tail * factor).to(tl.float8e4nv), tail_column < WIDTH)
    if LEFT > 0:
        left_fp8 = (left * factor).to(tl.float8e4nv)
        tl.store(values_row - LEFT + left_column, left_fp8, left_column < LEFT)


def _launch(
    activation: str, x: Tensor, up: Tensor | None = None, left: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`left` goes before the activated columns, as it is."""
    width, left_width = x.shape[-1], 0 if left is None else left.shape[-1]
    rows = x.reshape(-1, width)
    up_rows = rows if up is None else up.reshape(-1, width)
    values, scales = empty_rows((*x.shape[:-1], left_width + width), x.device)
    head = 1 << (width.bit_length() - 1)
    launch(
        _quantize_rows_program,
        (len(rows),),
        *(rows, up_rows, left, values, scales, rows.stride(0), up_rows.stride(0)),
        LEFT=left_width,
        LEFT_BLOCK=power_of_two_above(left_width),
        WIDTH=width,
        HEAD=head,
        TAIL=0 if head == width else power_of_two_above(width - head),
        ACTIVATION=activation,
        num_warps=min(max(head // COLUMNS_PER_WARP, 1), 16),
    )
    return values, scales


def _beside_launch(left: Tensor, x: Tensor, up: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _launch("gelu" if up is None else "swiglu", x, up, left.contiguous())


gelu_beside_fp8 = Kernel("gelu_beside_fp8", _beside_reference, _beside_supports, _beside_launch)
swiglu_beside_fp8 = Kernel(
    "swiglu_beside_fp8", _swiglu_beside_reference, _beside_supports, _beside_launch
)
quantize_rows = Kernel("quantize_rows", _reference, _supports, partial(_launch, "none"))
gelu_fp8 = Kernel("gelu_fp8", _gelu_reference, _supports, partial(_launch, "gelu"))
swiglu_fp8 = Kernel("swiglu_fp8", _swiglu_reference, _supports, partial(_launch, "swiglu"))
