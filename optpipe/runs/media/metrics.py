"""How far one set of outputs is from another."""

import math
from dataclasses import dataclass, replace

import numpy as np

from optpipe.errors import InputError
from optpipe.measure.metrics import psnr, relative_error, ssim
from optpipe.profile import Tolerance
from optpipe.runs import spool
from optpipe.runs.record import Outputs

MAX_STEP_ERROR = 4
"""In nudges: see `Steps`."""
RARE = 0.05
"""The share of a lossy run's rows, besides one, that a nudge may excuse."""


@dataclass(frozen=True)
class Steps:
    """The largest error of each part on the same inputs, over what a nudge does to stock's."""

    denoiser: float
    denoiser_step: int
    scheduler: float
    scheduler_step: int
    vae: float

    def failures(self) -> list[str]:
        if self.scheduler == math.inf:
            return ["the sampler takes other steps than stock's"]
        errors = {
            f"the denoiser's error at step {self.denoiser_step + 1}": self.denoiser,
            f"the scheduler's error at step {self.scheduler_step + 1}": self.scheduler,
            "the VAE's error": self.vae,
        }
        return [
            f"{name} is {error:,.1f} times what rounding explains, and {MAX_STEP_ERROR} may pass"
            for name, error in errors.items()
            if not error <= MAX_STEP_ERROR
        ]


@dataclass(frozen=True)
class Nudges:
    """The farthest that nudges moved stock's own image."""

    psnr: float
    latent_error: float
    excuses: bool
    """Whether the row is outside the limits, and passes since these are about as far."""


@dataclass(frozen=True, kw_only=True)
class Baseline(Outputs):
    """Stock's outputs, with what stock found of each row of the outputs to be judged."""

    nudges: list[Nudges]
    steps: list[Steps] | None

    def only(self, row: int) -> "Baseline":
        own, steps = super().only(row), self.steps and [self.steps[row]]
        return Baseline(own.frames, own.latents, nudges=[self.nudges[row]], steps=steps)


@dataclass(frozen=True)
class Distance:
    """Each frame is held to what an image is, so the first three are of the worst frames."""

    psnr: float
    ssim: float
    max_error: float
    latent_error: float | None
    nudges: Nudges | None = None
    steps: Steps | None = None
    frame: int | None = None
    """Of a video that differs, the frame with this PSNR. It is counted from 0."""

    @property
    def severity(self) -> float:
        return -self.psnr


@dataclass(frozen=True)
class Agreement:
    rows: list[Distance]
    worst: Distance
    """Each measure at its worst, over all rows."""
    worst_unexcused: Distance | None
    count: int
    excused: int
    identical: bool
    finite: bool

    def joined(self, other: "Agreement", first_row: int) -> "Agreement":
        """The verdict on both, without their rows. `other`'s start at `first_row`."""
        unexcused = [side.worst_unexcused for side in (self, other) if side.worst_unexcused]
        return Agreement(
            rows=[],
            worst=_worst([self.worst, other.worst]),
            worst_unexcused=_worst(unexcused) if unexcused else None,
            count=self.count + other.count,
            excused=self.excused + other.excused,
            identical=self.identical and other.identical,
            finite=self.finite and other.finite,
        )

    def failures(self, tolerance: Tolerance, error_name: str = "latent error") -> list[str]:
        if not self.finite:
            return ["the outputs hold NaN or infinity"]
        found = self.worst.steps.failures() if self.worst.steps else []
        # Few samples lie between two pictures. Without steps to judge, many are a sign of damage.
        if not self.worst.steps and self.excused > (most := 1 + round(self.count * RARE)):
            found.append(
                f"{self.excused:,} rows are outside the limits, and a nudge excuses {most:,}"
            )
        worst = self.worst_unexcused
        return found + (excesses(worst, tolerance, error_name) if worst else [])

    def notes(self, tolerance: Tolerance) -> list[str]:
        rows = "1 row is" if self.excused == 1 else f"{self.excused:,} rows are"
        note = f"{rows} outside the limits only about as far as a nudge moves stock's own image."
        return [note] if self.excused else []


def excesses(
    distance: Distance, tolerance: Tolerance, error_name: str = "latent error"
) -> list[str]:
    found = []
    least, most = tolerance.min_psnr, tolerance.max_relative_error
    if least is not None and distance.psnr < least:
        where = "" if distance.frame is None else f" in frame {distance.frame}"
        found.append(f"PSNR {distance.psnr:.2f} dB{where} is below min_psnr {least:g}")
    error = distance.latent_error
    if most is not None and error is not None and error > most:
        found.append(f"{error_name} {error:.3g} is above max_relative_error {most:g}")
    return found


def clip_distance(baseline: np.ndarray, clip: np.ndarray, with_ssim: bool = True) -> Distance:
    """SSIM takes most of the time. It is NaN if it is left out."""
    found: list[Distance] = []
    with np.errstate(all="ignore"):  # NaN is a result here.
        for a, b in zip(map(spool.read, baseline), map(spool.read, clip), strict=True):
            similarity = ssim(a, b) if with_ssim else math.nan
            found.append(Distance(psnr(a, b), similarity, abs(a - b).max(), None, frame=len(found)))
    worst = _worst(found)
    return worst if len(found) > 1 and worst.max_error else replace(worst, frame=None)


def compare(baseline: Outputs, candidate: Outputs, with_ssim: bool = True) -> Agreement:
    theirs = candidate.arrays()
    pairs = {
        name: (mine, theirs[name]) for name, mine in baseline.arrays().items() if name in theirs
    }
    for name, (first, second) in pairs.items():
        if first.shape != second.shape:
            raise InputError(f"The {name} differ in shape: {first.shape} against {second.shape}.")
    rows = [clip_distance(a, b, with_ssim) for a, b in zip(*pairs["frames"], strict=True)]
    if "latents" in pairs:
        with np.errstate(all="ignore"):
            errors = map(relative_error, *pairs["latents"])
            rows = [replace(row, latent_error=e) for row, e in zip(rows, errors, strict=True)]
    if isinstance(baseline, Baseline):
        rows = [
            replace(
                row, nudges=baseline.nudges[i], steps=baseline.steps[i] if baseline.steps else None
            )
            for i, row in enumerate(rows)
        ]
    unexcused = [row for row in rows if not (row.nudges and row.nudges.excuses)]
    return Agreement(
        rows=rows,
        worst=_worst(rows),
        worst_unexcused=_worst(unexcused) if unexcused else None,
        count=len(rows),
        excused=len(rows) - len(unexcused),
        identical=not any(row.max_error or row.latent_error for row in rows),
        finite=baseline.is_finite() and candidate.is_finite(),
    )


def _worst(rows: list[Distance]) -> Distance:
    errors = [row.latent_error for row in rows if row.latent_error is not None]
    nudges = [row.nudges for row in rows if row.nudges]
    steps = [row.steps for row in rows if row.steps]
    return Distance(  # Unlike Python's min and max, NumPy's keep a NaN.
        psnr=float(np.min([row.psnr for row in rows])),
        ssim=float(np.min([row.ssim for row in rows])),
        max_error=float(np.max([row.max_error for row in rows])),
        latent_error=float(np.max(errors)) if errors else None,
        nudges=min(nudges, key=lambda one: one.psnr, default=None),
        steps=worst_steps(steps) if steps else None,
        frame=rows[np.argmin([row.psnr for row in rows])].frame,
    )


def worst_steps(rows: list[Steps]) -> Steps:
    first = rows[np.argmax([row.denoiser for row in rows])]
    second = rows[np.argmax([row.scheduler for row in rows])]
    vae = float(np.max([row.vae for row in rows]))
    return Steps(first.denoiser, first.denoiser_step, second.scheduler, second.scheduler_step, vae)
