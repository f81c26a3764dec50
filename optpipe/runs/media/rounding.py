"""Telling rounding from damage, by what a nudge of that size does to stock.

A sampler amplifies rounding, so final images alone cannot tell. Single steps can.
"""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from optpipe.profile import Tolerance
from optpipe.runs.media.metrics import Baseline, Nudges, Steps, compare, excesses, worst_steps
from optpipe.runs.media.stepping import nudged, to_tensor
from optpipe.runs.record import Outputs, Trace

MAX_NUDGES = 16
"""A sampler that is undecided between two images takes the other one only now and then."""
MAX_DRIFT = 2
"""A row may be this many times as far from stock as its farthest nudge."""

_NUDGE_SIZES = {"float32": 2**-17, "float16": 2**-11, "bfloat16": 2**-8}
"""Half the gap between neighbouring values. float32's allows for long sums in another order."""


class Caller(Protocol):
    pipe: Any
    device: torch.device

    @property
    def dtype(self) -> str: ...

    def record(self, followed: Trace | None = None) -> tuple[Outputs, float]: ...


def baseline_for(
    stock: Caller,
    recorded: Outputs,
    outputs: Outputs,
    tolerance: Tolerance,
    by_step: bool,
    grain: float = 0,
) -> Outputs:
    """`recorded`, with what stock shows of the distance of `outputs` from it.

    `grain` is the share of their values by which the frames were rounded after decoding.
    """
    agreement = compare(recorded, outputs, with_ssim=False)
    if agreement.identical or not agreement.finite:
        return recorded
    within = [not excesses(row, tolerance) for row in agreement.rows]
    size, steps = tolerance.nudge, None
    if by_step and outputs.trace:
        size = _rounding_size(stock.dtype, stock.device)
        steps = _judge_steps(stock, outputs, size, grain)
    elif not size or all(within):
        return recorded

    nudges = [Nudges(math.inf, 0.0, False)] * len(agreement.rows)
    for seed in range(MAX_NUDGES):
        with nudged(stock.pipe, size, seed):
            moved = compare(recorded, stock.record()[0], with_ssim=False).rows
        for index, (row, nudge) in enumerate(zip(agreement.rows, moved, strict=True)):
            psnr = min(nudges[index].psnr, nudge.psnr)
            error = max(nudges[index].latent_error, nudge.latent_error or 0)
            is_near = row.psnr >= psnr - 20 * math.log10(MAX_DRIFT)
            is_near &= (row.latent_error or 0) <= MAX_DRIFT * error
            nudges[index] = Nudges(psnr, error, is_near and not within[index])
        is_settled = all(ok or nudge.excuses for ok, nudge in zip(within, nudges, strict=True))
        if is_settled or any(row.failures() for row in steps or ()):
            break
    return Baseline(recorded.frames, recorded.latents, nudges=nudges, steps=steps)


def _rounding_size(dtype: str, device: torch.device) -> float:
    uses_tf32 = dtype == "float32" and device.type == "cuda" and torch.backends.cudnn.allow_tf32
    return _NUDGE_SIZES["float16" if uses_tf32 else dtype]  # Both have 10 bits of mantissa.


def _judge_steps(stock: Caller, outputs: Outputs, size: float, grain: float) -> list[Steps]:
    """Stock is given each of the run's steps, first as it was and then nudged."""
    exact = stock.record(followed=outputs.trace)[0]
    with nudged(stock.pipe, size, seed=0):
        moved = stock.record(followed=outputs.trace)[0]
    theirs, mine, nudge = outputs.trace, exact.trace, moved.trace
    if not (theirs and mine and nudge and _shapes(theirs) == _shapes(mine)):
        return [Steps(0.0, 0, math.inf, 0, 0.0)] * len(outputs.frames)
    found = []
    for row in range(len(theirs.outputs)):
        denoiser = _in_nudges(mine.outputs[row], theirs.outputs[row], nudge.outputs[row], size)
        scheduler = _in_nudges(mine.latents[row], theirs.latents[row], mine.latents[row], size / 2)
        found.append(Steps(*_largest(denoiser), *_largest(scheduler), vae=0))
    if len(found) != len(outputs.frames):  # Which steps made which frames is unknown.
        found = [worst_steps(found)] * len(outputs.frames)
    clips = zip(found, exact.frames, outputs.frames, moved.frames, strict=True)
    return [
        replace(steps, vae=_largest(_in_nudges(a, b, c, max(size, grain)))[0])
        for steps, a, b, c in clips
    ]


def _shapes(trace: Trace) -> list[tuple[int, ...]]:
    return [array.shape for array in trace.arrays().values()]


def _in_nudges(
    exact: np.ndarray, judged: np.ndarray, moved: np.ndarray, least: float
) -> list[float]:
    """Each step's or frame's error over the nudge's, taken as at least `least` of the values."""
    ratios = []
    for step in zip(exact, judged, moved, strict=True):
        values, *others = (to_tensor(array).double() for array in step)
        error, nudge = (float((other - values).norm()) for other in others)
        ratios.append(error and error / max(nudge, least * float(values.norm()), 1e-30))
    return ratios


def _largest(ratios: list[float]) -> tuple[float, int]:
    step = int(np.argmax(ratios))  # It finds a NaN too.
    return ratios[step], step
