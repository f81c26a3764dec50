"""SiLU(RMSNorm(x + bias + skip)), written as the input of a causal convolution.

Clips are contiguous [batch, frames, height, width, channels]. One pass gives three of them:
the sum, if it is asked for; the windows, where each frame of the result has the frames before it
stacked as channels; and the last frames, which are the next chunk's `past`. One that is not
needed has no frames.
"""

from __future__ import annotations

from itertools import product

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

TILE = 2048  # The elements of one program, and so the most channels.
MAX_GRID = 2**16 - 1
PAST_FRAMES = 2


def stack_windows(past: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """The windows, oldest frame first, and the next chunk's `past`."""
    if past is None:
        return x, x[:, :0].clone()
    clip, frames, taps = [*past.unbind(1), *x.unbind(1)], x.shape[1], past.shape[1] + 1
    windows = x.new_empty(*x.shape[:-1], taps, x.shape[-1])
    for frame, tap in product(range(frames), range(taps)):  # `cat` would need a second copy.
        windows[:, frame, :, :, tap] = clip[frame + tap]
    return windows.flatten(-2), torch.stack(clip[frames:], dim=1)


def _reference(
    x: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    weight: Tensor,
    scale: float,
    past: Tensor | None,
    keep_sum: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    total = x + bias if skip is None else (x + bias).add_(skip)
    unit = functional.normalize(total.to(torch.promote_types(x.dtype, torch.float32)), dim=-1)
    out = functional.silu(unit.to(x.dtype).mul_(scale).mul_(weight), inplace=True)
    del unit
    return total if keep_sum else x[:, :0].clone(), *stack_windows(past, out)


def _supports(
    x: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    weight: Tensor,
    scale: float,
    past: Tensor | None,
    keep_sum: bool,
) -> bool:
    given = [tensor for tensor in (x, bias, skip, weight, past) if tensor is not None]
    return (
        x.dtype in FLOAT_DTYPES
        and all(tensor.dtype == x.dtype and tensor.is_contiguous() for tensor in given)
        and bias.shape == weight.shape == x.shape[4:]
        and (skip is None or skip.shape == x.shape)
        and (past is None or (len(past), past.shape[2:]) == (len(x), x.shape[2:]))
        and (past is None or past.shape[1] <= PAST_FRAMES)
        and x.shape[4] <= TILE
        and len(x) <= MAX_GRID
    )


# Options are values rather than constants, so that a decoder compiles once for each width.
@jit(do_not_specialize=["pixels", "frames", "past_frames", "has_skip", "keep_sum"])
def _causal_norm_program(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    past_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    windows_ptr: tl.tensor,
    last_ptr: tl.tensor,
    scale: float,
    pixels: int,
    frames: int,
    past_frames: int,
    has_skip: int,
    keep_sum: int,
    CHANNELS: tl.constexpr,
    MOST_TAPS: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some pixels of one frame. Neighbouring programs take the frames that share their rows."""
    frame = tl.program_id(0) % (past_frames + frames)
    first = (tl.program_id(0) // (past_frames + frames)).to(tl.int64) * PIXELS
    batch = tl.program_id(1).to(tl.int64)
    pixel, channel = tl.arange(0, PIXELS)[:, None], tl.arange(0, BLOCK)[None, :]
    real = channel < CHANNELS
    inside = (first + pixel < pixels) & real
    tile = pixel * CHANNELS + channel
    if frame < past_frames:
        start = ((batch * past_frames + frame) * pixels + first) * CHANNELS
        out = tl.load(past_ptr + start + tile, inside, 0.0)
    else:
        start = ((batch * frames + frame - past_frames) * pixels + first) * CHANNELS
        x = tl.load(x_ptr + start + tile, inside, 0.0).to(tl.float32)
        skip = tl.load(skip_ptr + start + tile, inside & (has_skip != 0), 0.0).to(tl.float32)
        x += tl.load(bias_ptr + channel, real, 0.0).to(tl.float32) + skip
        tl.store(sum_ptr + start + tile, x.to(sum_ptr.dtype.element_ty), inside & (keep_sum != 0))
        factor = scale / tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-12)  # As `normalize` does.
        x *= factor[:, None] * tl.load(weight_ptr + channel, real, 0.0).to(tl.float32)
        out = (x * tl.sigmoid(x)).to(windows_ptr.dtype.element_ty)
    taps = past_frames + 1
    for tap in tl.static_range(MOST_TAPS):
        window = frame - tap
        start = (((batch * frames + window) * pixels + first) * taps + tap) * CHANNELS
        wanted = (tap < taps) & (window >= 0) & (window < frames)
        tl.store(windows_ptr + start + (pixel * taps * CHANNELS + channel), out, inside & wanted)
    start = ((batch * past_frames + frame - frames) * pixels + first) * CHANNELS
    tl.store(last_ptr + start + tile, out, inside & (frame >= frames))


def _launch(
    x: Tensor,
    bias: Tensor,
    skip: Tensor | None,
    weight: Tensor,
    scale: float,
    past: Tensor | None,
    keep_sum: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, frames, height, width, channels = x.shape
    past_frames = 0 if past is None else past.shape[1]
    total, last = (x.new_empty(batch, n, *x.shape[2:]) for n in (frames * keep_sum, past_frames))
    windows = x.new_empty(*x.shape[:-1], (past_frames + 1) * channels)
    tensors = x, bias, skip, weight, past, total, windows, last
    block = power_of_two_above(channels)
    launch(
        _causal_norm_program,
        (blocks_needed(height * width, TILE // block) * (past_frames + frames), batch),
        *(x if tensor is None or not tensor.numel() else tensor for tensor in tensors),  # Unused.
        *(scale, height * width, frames, past_frames, int(skip is not None), int(keep_sum)),
        CHANNELS=channels,
        MOST_TAPS=PAST_FRAMES + 1,
        PIXELS=TILE // block,
        BLOCK=block,
    )
    return total, windows, last


causal_norm = Kernel("causal_norm", _reference, _supports, _launch)
