"""How far one array is from another."""

import math

import numpy as np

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
    return float(np.mean(list(map(_channel_ssim, baseline, image))))


def _channel_ssim(baseline: np.ndarray, image: np.ndarray) -> float:
    side = min(SSIM_WINDOW, *baseline.shape)
    unbiased = side**2 / max(side**2 - 1, 1)

    def local_mean(values: np.ndarray) -> np.ndarray:
        for _ in range(2):  # Down the columns, and then down those of the transpose.
            count = len(values) - side + 1
            total = values[:count].copy(order="K")
            for start in range(1, side):
                total += values[start : start + count]
            values = total.T
        return values / side**2

    x, y = baseline.astype(np.float64), image.astype(np.float64)
    mean_x, mean_y = local_mean(x), local_mean(y)
    mean_squares = mean_x**2 + mean_y**2
    variances = unbiased * (local_mean(x * x + y * y) - mean_squares)
    covariance = unbiased * (local_mean(x * y) - mean_x * mean_y)
    luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_squares + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return float(np.mean(luminance * structure))
