"""Large matmuls with an activation that cuBLAS cannot apply: SwiGLU, or GELU into fp8.

Each program stays on its multiprocessor and takes tile after tile, loaded by Hopper's tensor memory
accelerator (TMA). That multiplies as fast as cuBLAS, and the activation needs no pass of its own.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.activations import silu, tanh_gelu
from optpipe.kernels.dispatch import (
    blocks_needed,
    capability,
    jit,
    launch,
    or_else,
    tl,
    why_no_triton,
)
from optpipe.kernels.matmul.split_k import multiprocessors
from optpipe.kernels.quant.fp8_rows import Fp8Rows, bounding_scale, empty_rows, largest_of_layer
from optpipe.kernels.swiglu import swiglu

ROWS, HALF = 128, 128  # A tile is two halves wide. For SwiGLU they are the gate's and the up's.
STEP_BYTES = 128
GROUP = 18  # Rows of tiles that are taken together, so that their inputs stay in the L2 cache.
STAGES = {2: 3, 1: 4}  # By the bytes of a value.
MIN_TILES = 4  # For each multiprocessor. With fewer, too many are idle during the last.


@jit
def _corner(
    tile: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    first = tile // (GROUP * ACROSS) * GROUP
    size = tl.minimum(down - first, GROUP)
    return first + tile % size, tile % (GROUP * ACROSS) // size


@jit
def _gelu(
    total: tl.tensor,
    column: tl.tensor,
    x_scale: tl.tensor,
    out_scale: tl.tensor,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total *= x_scale[:, None] * tl.load(weight_scale_ptr + column, column < WIDTH, 0.0)[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32)[None, :]
    return (tanh_gelu(total, ROUGH=True) * (1.0 / out_scale)[:, None]).to(tl.float8e4nv)


@jit(do_not_specialize=["rows"])
def _persistent_program(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    x_scale_ptr: tl.tensor,
    weight_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    rows: int,
    SWIGLU: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    columns: tl.constexpr = HALF if SWIGLU else 2 * HALF
    across: tl.constexpr = (WIDTH + columns - 1) // columns
    down = tl.cdiv(rows, ROWS)
    if not SWIGLU:
        largest = largest_of_layer(weight_scale_ptr, bias_ptr, WIDTH)
    stored = tl.program_id(0) - PROGRAMS  # A count of its own lets the next tile's loads start.
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        m, n = _corner(tile, down, across, GROUP)
        total = tl.zeros((ROWS, 2 * HALF), tl.float32)
        for k in range((DEPTH + STEP - 1) // STEP):
            inputs = x.load([m * ROWS, k * STEP])
            if SWIGLU:
                weights = weight.load([0, n * columns, k * STEP]).reshape(2 * HALF, STEP)
            else:
                weights = weight.load([n * columns, k * STEP])
            total = tl.dot(inputs, weights.T, total)

        stored += PROGRAMS
        m, n = _corner(stored, down, across, GROUP)
        left, right = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, HALF)), (0, 2, 1)))
        if SWIGLU:
            product = silu(left, ROUGH=out.dtype == tl.bfloat16) * right
            out.store([m * ROWS, n * columns], product.to(out.dtype))
        else:
            row, column = m * ROWS + tl.arange(0, ROWS), n * columns + tl.arange(0, HALF)
            x_scale = tl.load(x_scale_ptr + row, row < rows, 0.0)
            out_scale = bounding_scale(x_scale, largest)
            tl.store(out_scale_ptr + row, out_scale, (row < rows) & (n == 0))
            rest = x_scale, out_scale, weight_scale_ptr, bias_ptr
            out.store([m * ROWS, n * columns], _gelu(left, column, *rest, WIDTH))
            out.store([m * ROWS, n * columns + HALF], _gelu(right, column + HALF, *rest, WIDTH))


def _launch(x: Tensor, weight: Tensor, out: Tensor, *scales_and_bias: Tensor | None) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor

    step, programs = STEP_BYTES // x.itemsize, multiprocessors(x.device) or 2
    weight_tile = [2, HALF, step] if weight.ndim == 3 else [2 * HALF, step]
    launch(
        _persistent_program,
        (programs,),
        TensorDescriptor.from_tensor(x.flatten(0, -2), [ROWS, step]),
        TensorDescriptor.from_tensor(weight, weight_tile),
        TensorDescriptor.from_tensor(out.flatten(0, -2), [ROWS, HALF]),
        *scales_and_bias,
        x.numel() // x.shape[-1],
        SWIGLU=weight.ndim == 3,
        WIDTH=out.shape[-1],
        DEPTH=x.shape[-1],
        ROWS=ROWS,
        HALF=HALF,
        STEP=step,
        GROUP=GROUP,
        PROGRAMS=programs,
        num_warps=8,
        num_stages=STAGES[x.itemsize],
    )


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether TMA can read them, and they keep a Hopper GPU full."""
    if torch.compiler.is_compiling() or why_no_triton(x.device):
        return False
    tiles = x.numel() // x.shape[-1] // ROWS * blocks_needed(weight.shape[0], 2 * HALF)
    return (
        (x.is_cpu or capability(x.device) == (9, 0))
        and tiles >= max(MIN_TILES * multiprocessors(x.device), 1)
        and x.dtype == weight.dtype
        and weight.shape[0] % 16 == weight.shape[1] % 16 == 0
        and all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight))
    )


def swiglu_reference(x: Tensor, weight: Tensor) -> Tensor:
    return swiglu.reference(*functional.linear(x, weight).chunk(2, -1))


def _swiglu_in_two(x: Tensor, weight: Tensor) -> Tensor:
    return swiglu(*functional.linear(x, weight).chunk(2, -1))


def launch_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight.shape[0] // 2)
    _launch(x, weight.unflatten(0, (2, -1)), out, None, None, None, None)
    return out


def linear_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` holds the gate's rows, and then the up's."""
    if x.itemsize == 2 and suits(x, weight):
        return or_else("SwiGLU matmul", launch_swiglu, _swiglu_in_two, x, weight)
    return _swiglu_in_two(x, weight)


def launch_scaled_gelu(
    weight_q: Tensor, x: Fp8Rows, scales: Tensor, bias: Tensor | None
) -> Fp8Rows:
    values, out_scales = empty_rows((*x.scales.shape, weight_q.shape[0]), weight_q.device)
    _launch(x.values, weight_q, values, x.scales.contiguous(), scales, bias, out_scales)
    return Fp8Rows(values, out_scales, x.dtype)
