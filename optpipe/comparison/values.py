"""What an array's values show it to be, where its dtype and shape do not."""

import numpy as np

_HIGHEST_NEGATIVE_FILL, _LOWEST_POSITIVE_FILL = -100, 10_000
_FILL_SPREAD, _FILL_GAP = 4, 16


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
