"""x + bias + skip in one pass over channels-last images. `bias` is per channel."""

from __future__ import annotations

import torch
from torch import Tensor

from optpipe.kernels.dispatch import FLOAT_DTYPES, Kernel, blocks_needed, jit, launch, tl

TILE_PIXELS, TILE_CHANNELS = 16, 128


def _reference(x: Tensor, bias: Tensor, skip: Tensor | None) -> Tensor:
    biased = x + bias[:, None, None]
    return biased if skip is None else biased.add_(skip)


def _supports(x: Tensor, bias: Tensor, skip: Tensor | None) -> bool:
    return (
        x.dtype in FLOAT_DTYPES
        and bias.shape == x.shape[1:2]
        and bias.is_contiguous()
        and all(
            image.shape == x.shape and image.is_contiguous(memory_format=torch.channels_last)
            for image in (x, skip)
            if image is not None
        )
    )


@jit(do_not_specialize=["pixels"])
def _bias_residual_program(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: int,
    channels: int,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inside = (pixel < pixels) & (channel < channels)
    place = pixel * channels + channel
    out = tl.load(x_ptr + place, inside, 0.0).to(tl.float32)
    out += tl.load(bias_ptr + channel, channel < channels, 0.0).to(tl.float32)
    if skip_ptr is not None:
        out += tl.load(skip_ptr + place, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + place, out.to(out_ptr.dtype.element_ty), inside)


def _launch(x: Tensor, bias: Tensor, skip: Tensor | None) -> Tensor:
    channels = x.shape[1]
    pixels = x.numel() // channels
    out = torch.empty_like(x, memory_format=torch.channels_last)
    launch(
        _bias_residual_program,
        (blocks_needed(pixels, TILE_PIXELS), blocks_needed(channels, TILE_CHANNELS)),
        *(x, bias, skip, out, pixels, channels),
        PIXELS=TILE_PIXELS,
        CHANNELS=TILE_CHANNELS,
    )
    return out


bias_residual = Kernel("bias_residual", _reference, _supports, _launch, torch.channels_last)
