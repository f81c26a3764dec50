"""GroupNorm(x + offset) on channels-last images, with or without a SiLU after it.

`offset` is per channel: the bias of the convolution before, which so needs no pass of its own.
It may be [batch, channels], to carry a time embedding too.
Three programs run: partial sums per channel, statistics per group, then the result.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optpipe.kernels.dispatch import (
    FLOAT_DTYPES,
    Kernel,
    blocks_needed,
    jit,
    launch,
    power_of_two_above,
    tl,
)

CHUNKS = 256  # Pixels are summed in this many parts at most, to fill the GPU at batch 1.
MIN_GROUP, MAX_GROUP_SIZE = 16, 128
TILE_PIXELS, TILE_CHANNELS = 32, 128


def _reference(
    x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, groups: int, eps: float
) -> Tensor:
    if offset is not None:
        x = x + offset[..., None, None]
    return functional.group_norm(x, groups, weight, bias, eps)


def _silu_reference(
    x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, groups: int, eps: float
) -> Tensor:
    return functional.silu(_reference(x, offset, weight, bias, groups, eps), inplace=True)


def _supports(
    x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, groups: int, eps: float
) -> bool:
    return (
        x.dtype in FLOAT_DTYPES
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.shape[0] < 2**16
        and x.shape[1] % groups == 0
        and x.shape[1] // groups <= MAX_GROUP_SIZE
        and all(
            vector.shape == x.shape[1:2] and vector.is_contiguous() for vector in (weight, bias)
        )
        and (offset is None or offset.shape in (x.shape[1:2], x.shape[:2]))
        and (offset is None or offset.is_contiguous())
    )


@jit(do_not_specialize=["pixels"])
def _sums_program(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    pixels: int,
    channels: int,
    chunk_size: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Sums of d and d² over a chunk of pixels, with d measured from the channel's first pixel.

    The pivot keeps the variance accurate when the mean is large.
    """
    chunk, batch = tl.program_id(0), tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real = channel < channels
    image = x_ptr + batch * pixels * channels
    pivot = tl.load(image + channel, real, 0.0).to(tl.float32)
    first = tl.zeros((PIXELS, CHANNELS), tl.float32)
    second = tl.zeros((PIXELS, CHANNELS), tl.float32)
    start = 0
    while start < chunk_size:
        pixel = chunk * chunk_size + start + tl.arange(0, PIXELS)
        inside = (pixel[:, None] < pixels) & real[None, :]
        x = tl.load(image + pixel[:, None].to(tl.int64) * channels + channel[None, :], inside, 0.0)
        distance = tl.where(inside, x.to(tl.float32) - pivot[None, :], 0.0)
        first += distance
        second += distance * distance
        start += PIXELS
    sums = sums_ptr + (batch * tl.num_programs(0) + chunk) * 2 * channels + channel
    tl.store(sums, tl.sum(first, 0), real)
    tl.store(sums + channels, tl.sum(second, 0), real)


@jit(do_not_specialize=["pixels", "chunks"])
def _statistics_program(
    x_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    pixels: int,
    channels: int,
    chunks: int,
    group_size: int,
    eps: float,
    CHUNKS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET_STRIDE: tl.constexpr,
) -> None:
    """For each channel of one group, what to subtract from x and what to multiply it by."""
    batch = tl.program_id(1).to(tl.int64)
    real = tl.arange(0, GROUP) < group_size
    channel = tl.program_id(0) * group_size + tl.arange(0, GROUP)
    chunk = tl.arange(0, CHUNKS)[:, None]
    sums = sums_ptr + (batch * chunks + chunk) * 2 * channels + channel[None, :]
    inside = (chunk < chunks) & real[None, :]
    first = tl.sum(tl.load(sums, inside, 0.0), 0) / pixels
    second = tl.sum(tl.load(sums + channels, inside, 0.0), 0) / pixels

    offset = tl.zeros((GROUP,), tl.float32)
    if offset_ptr is not None:
        offset = tl.load(offset_ptr + batch * OFFSET_STRIDE + channel, real, 0.0).to(tl.float32)
    pivot = tl.load(x_ptr + batch * pixels * channels + channel, real, 0.0).to(tl.float32)
    channel_mean = pivot + first + offset
    mean = tl.sum(channel_mean) / group_size
    apart = tl.where(real, channel_mean - mean, 0.0)
    variance = tl.sum(tl.maximum(second - first * first, 0.0) + apart * apart) / group_size

    weight = tl.load(weight_ptr + channel, real, 0.0).to(tl.float32)
    affine = affine_ptr + batch * 2 * channels + channel
    tl.store(affine, mean - offset, real)
    tl.store(affine + channels, weight * tl.rsqrt(variance + eps), real)


@jit(do_not_specialize=["pixels"])
def _result_program(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: int,
    channels: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    batch = tl.program_id(2).to(tl.int64)
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real = channel < channels
    inside = (pixel < pixels) & real
    place = (batch * pixels + pixel) * channels + channel
    x = tl.load(x_ptr + place, inside, 0.0).to(tl.float32)
    affine = affine_ptr + batch * 2 * channels + channel
    normed = (x - tl.load(affine, real, 0.0)) * tl.load(affine + channels, real, 0.0)
    normed += tl.load(bias_ptr + channel, real, 0.0).to(tl.float32)
    out = out_ptr + place
    if SILU:
        normed *= tl.sigmoid(normed)
    tl.store(out, normed.to(out_ptr.dtype.element_ty), inside)


def _launch(*arguments: Any, silu: bool = False) -> Tensor:
    x, offset, weight, bias, groups, eps = arguments
    batch, channels, height, width = x.shape
    pixels = height * width
    tiles = blocks_needed(pixels, TILE_PIXELS)
    group_size = channels // groups
    group = max(power_of_two_above(group_size), MIN_GROUP)
    # A group's sums must fit in registers. Wide images fill the GPU with their columns instead.
    max_chunks = max(CHUNKS * MIN_GROUP // group, 1)
    chunk_size = blocks_needed(tiles, max_chunks) * TILE_PIXELS
    chunks = blocks_needed(pixels, chunk_size)
    columns = blocks_needed(channels, TILE_CHANNELS)
    tile = {"PIXELS": TILE_PIXELS, "CHANNELS": TILE_CHANNELS}

    sums = x.new_empty(batch, chunks, 2, channels, dtype=torch.float32)
    affine = x.new_empty(batch, 2, channels, dtype=torch.float32)
    out = torch.empty_like(x, memory_format=torch.channels_last)
    launch(
        _sums_program,
        (chunks, columns, batch),
        *(x, sums, pixels, channels, chunk_size),
        **tile,
        num_warps=8,
    )
    launch(
        _statistics_program,
        (groups, batch),
        *(x, sums, offset, weight, affine, pixels, channels, chunks, group_size, eps),
        CHUNKS=max_chunks,
        GROUP=group,
        OFFSET_STRIDE=channels if offset is not None and offset.ndim == 2 else 0,
    )
    launch(
        _result_program,
        (tiles, columns, batch),
        *(x, affine, bias, out, pixels, channels),
        **tile,
        SILU=silu,
    )
    return out


group_norm = Kernel("group_norm", _reference, _supports, _launch, torch.channels_last)
group_norm_silu = Kernel(
    "group_norm_silu", _silu_reference, _supports, partial(_launch, silu=True), torch.channels_last
)
