"""How far one set of outputs is from another."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from optpipe.errors import InputError
from optpipe.profile import Tolerance
from optpipe.runs.record import Outputs

SSIM_WINDOW = 7


def psnr(baseline: np.ndarray, image: np.ndarray) -> float:
    """In decibels, for values in 0..1."""
    mean_square = np.mean(np.square(image.astype(np.float64) - baseline))
    return math.inf if mean_square == 0 else float(-10 * np.log10(mean_square))


def relative_error(baseline: np.ndarray, values: np.ndarray) -> float:
    """The norm of the difference over the norm of the baseline."""
    exact = baseline.astype(np.float64)
    distance = np.linalg.norm(values - exact)
    return 0.0 if distance == 0 else float(distance / np.linalg.norm(exact))


def ssim(baseline: np.ndarray, image: np.ndarray) -> float:
    """Structural similarity of two CHW images, with scikit-image's default settings."""
    side = min(SSIM_WINDOW, *baseline.shape[1:])
    unbiased = side**2 / max(side**2 - 1, 1)

    def local_mean(values: np.ndarray) -> np.ndarray:
        for axis in (1, 2):
            values = sliding_window_view(values, side, axis).mean(axis=-1)
        return values

    x, y = baseline.astype(np.float64), image.astype(np.float64)
    mean_x, mean_y = local_mean(x), local_mean(y)
    mean_squares = mean_x**2 + mean_y**2
    variances = unbiased * (local_mean(x * x + y * y) - mean_squares)
    covariance = unbiased * (local_mean(x * y) - mean_x * mean_y)
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return float(np.mean(luminance * structure))


@dataclass(frozen=True)
class Distance:
    psnr: float
    ssim: float
    max_error: float
    latent_error: float | None

    @property
    def severity(self) -> float:
        return -self.psnr


@dataclass(frozen=True)
class Agreement:
    rows: list[Distance]
    worst: Distance
    """Each measure at its worst, over all rows."""
    identical: bool
    finite: bool

    def joined(self, other: "Agreement", first_row: int) -> "Agreement":
        """The verdict on both, without their rows. `other`'s start at `first_row`."""
        both = self.identical and other.identical, self.finite and other.finite
        return Agreement([], _worst([self.worst, other.worst]), *both)

    def failures(self, tolerance: Tolerance) -> list[str]:
        if not self.finite:
            return ["the outputs hold NaN or infinity"]
        found = []
        least, most = tolerance.min_psnr, tolerance.max_relative_error
        if least is not None and self.worst.psnr < least:
            found.append(f"PSNR {self.worst.psnr:.2f} dB is below min_psnr {least:g}")
        error = self.worst.latent_error
        if most is not None and error is not None and error > most:
            found.append(f"latent error {error:.3g} is above max_relative_error {most:g}")
        return found


def compare(baseline: Outputs, candidate: Outputs) -> Agreement:
    theirs = candidate.arrays()
    pairs = {
        name: (mine, theirs[name]) for name, mine in baseline.arrays().items() if name in theirs
    }
    for name, (first, second) in pairs.items():
        if first.shape != second.shape:
            raise InputError(f"The {name} differ in shape: {first.shape} against {second.shape}.")
    with np.errstate(all="ignore"):  # NaN is a result here.
        latents = zip(*pairs["latents"], strict=True) if "latents" in pairs else ()
        errors = [relative_error(*pair) for pair in latents]
        rows = [
            Distance(
                psnr(a, b), ssim(a, b), float(np.abs(a - b).max()), errors[i] if errors else None
            )
            for i, (a, b) in enumerate(zip(*pairs["images"], strict=True))
        ]
    identical = all(np.array_equal(*pair) for pair in pairs.values())
    return Agreement(rows, _worst(rows), identical, baseline.is_finite() and candidate.is_finite())


def _worst(rows: list[Distance]) -> Distance:
    errors = [row.latent_error for row in rows if row.latent_error is not None]
    return Distance(  # Unlike Python's min and max, NumPy's keep a NaN.
        psnr=float(np.min([row.psnr for row in rows])),
        ssim=float(np.min([row.ssim for row in rows])),
        max_error=float(np.max([row.max_error for row in rows])),
        latent_error=float(np.max(errors)) if errors else None,
    )
