"""Rows in e4m3 with a float32 scale each: a row is about `values * scale`.

The scale maps a row's largest magnitude to 448, the largest in e4m3, so nothing is clipped. A row
that holds NaN or infinity gets NaN values. References end with `quantize`, and Triton
programs with `store_scale`.

Weights and the results of norms map a row's length to 448 instead. The values are floats, so they
lose next to nothing by it, and a product of two such rows has a bound that is known beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optpipe.kernels.dispatch import capability, jit, tl

FP8 = torch.float8_e4m3fn


class Fp8Rows(NamedTuple):
    values: Tensor
    """[..., width]"""
    scales: Tensor
    """[...]"""
    dtype: torch.dtype
    """What the rows would have been, and so what a product of them is."""


def as_rows(kernel: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    """`kernel`, with the values and scales that end its result made into one `Fp8Rows`."""

    def call(x: Tensor, *rest: Any) -> Any:
        *others, values, scales = kernel(x, *rest)
        rows = Fp8Rows(values, scales, x.dtype)
        return (*others, rows) if others else rows

    return call


def has_fp8(device: torch.device) -> bool:
    """Whether the device is a GPU that multiplies e4m3."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and capability(device) >= (8, 9)


def triton_can_store(x: Tensor) -> bool:
    """On the CPU it is Triton's interpreter that runs."""
    return x.is_cpu or has_fp8(x.device)


def quantize(x: Tensor, by_length: bool = False) -> tuple[Tensor, Tensor]:
    x = x.float()
    sizes = x.norm(dim=-1) if by_length else x.abs().amax(dim=-1)
    scales = sizes.clamp_min(1e-12) / 448  # The floor is for rows of zeros.
    return (x / scales[..., None]).to(FP8), scales


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales[..., None]


def empty_rows(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    values = torch.empty(shape, dtype=FP8, device=device)
    return values, torch.empty(shape[:-1], dtype=torch.float32, device=device)


@jit
def store_scale(scale_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Store the scale that maps a row's `size` to 448. Returns the factor for its values."""
    scale = tl.maximum(size, 1e-12) / 448.0
    tl.store(scale_ptr, scale)
    return 1.0 / scale


@jit
def largest_of_layer(
    weight_scale_ptr: tl.tensor, bias_ptr: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Its largest scale, and its largest bias."""
    scales, biases = tl.zeros((2048,), tl.float32), tl.zeros((2048,), tl.float32)
    for start in tl.static_range(0, WIDTH, 2048):
        column = start + tl.arange(0, 2048)
        scales = tl.maximum(scales, tl.load(weight_scale_ptr + column, column < WIDTH, 0.0))
        if bias_ptr is not None:
            biases = tl.maximum(biases, tl.abs(tl.load(bias_ptr + column, column < WIDTH, 0.0)))
    return tl.split(tl.max(tl.join(scales, biases), 0))


@jit
def bounding_scale(x_scale: tl.tensor, largest: tl.tuple) -> tl.tensor:
    """For a layer's result or its GELU, of which no tile of a matmul sees a whole row.

    Quantized rows are 448 long, or a sixteenth more once rounded.
    """
    scale, bias = largest
    return tl.maximum(476.0 * 476.0 * x_scale * scale + bias, 1e-12, tl.PropagateNan.ALL) / 448.0
