"""What an array's values show it to be, where its dtype and shape do not."""

import numpy as np

_HIGHEST_NEGATIVE_FILL, _LOWEST_POSITIVE_FILL = -90, 9_000
"""They allow for a score that was added to -100 or 10,000."""
_FILL_SPREAD, _FILL_GAP = 4, 16
_MOST_CLASSES = 64
_DARKEST_WHITE = 16
"""It leaves a dark grey picture room for rounding to the next level."""
_SMALLEST_COLUMN = 5e-5
"""As a share of the largest: far above float32's rounding, and below a score beside pixels."""


def fills_in(array: np.ndarray) -> np.ndarray:
    """Where it holds a mask's values, such as -1e9: of about one size, and far above the rest."""
    fills, sizes = np.zeros(array.shape, bool), np.abs(array.astype(np.result_type(array, "f4")))
    could_be = (array <= _HIGHEST_NEGATIVE_FILL) | (array >= _LOWEST_POSITIVE_FILL)
    while (could_be & ~fills).any():
        largest = sizes.max(where=~fills, initial=0)
        level = sizes > largest / _FILL_SPREAD
        if not (
            could_be[level].all() and 0 < sizes.max(where=~level, initial=0) <= largest / _FILL_GAP
        ):
            break
        fills = level
    return fills


def white_level(pixels: np.ndarray) -> int:
    """Of 8-bit values that may be a mask or classes, where a step of 1 is more than rounding."""
    largest = int(pixels.max())
    is_colour = pixels.shape[-1] in (3, 4)
    if largest > _MOST_CLASSES or (is_colour and largest != 1):
        return 255
    return 1 if largest <= 1 else max(largest, _DARKEST_WHITE)


def is_sound(array: np.ndarray) -> bool:
    """It swings below zero. Ids have at most one negative value, for padding."""
    if array.dtype != np.int16:
        return False
    negatives = array[array < 0]
    return bool(negatives.size and negatives.min() < negatives.max())


def worst_vector_error(stock: np.ndarray, judged: np.ndarray) -> float:
    """Of [rows, vectors, values]. One near zero is measured against its row's median vector."""
    errors = [0.0]
    for exact, other in zip(stock, judged, strict=True):
        exact = exact.astype(np.float64)
        if (sizes := np.linalg.norm(exact, axis=-1)).any():
            sizes = np.maximum(sizes, np.median(sizes[sizes > 0]))
            errors.append((np.linalg.norm(other - exact, axis=-1) / sizes).max())
    return float(np.max(errors))


def worst_column_error(stock: np.ndarray, judged: np.ndarray) -> float:
    """Of [rows, vectors, columns]. One that holds only rounding is measured against a floor."""
    exact = stock.astype(np.float64)
    sizes = np.linalg.norm(exact, axis=(0, 1))
    if not sizes.any():
        return 0.0
    sizes = np.maximum(sizes, _SMALLEST_COLUMN * sizes.max())
    return float((np.linalg.norm(judged - exact, axis=(0, 1)) / sizes).max())


def eight_bit_range(array: np.ndarray) -> tuple[int, int] | None:
    """Black and white, for floats that were made of an 8-bit picture."""
    for black, white in (0, 1), (-1, 1), (0, 255):
        if black <= array.min() and array.max() <= white:
            levels = (array.astype(np.float32) - black) * (255 / (white - black))
            if np.abs(levels - levels.round()).max() < 1e-3:
                return black, white
    return None
