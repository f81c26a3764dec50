"""Choosing the steps that `cache_steps` computes, from the error of skipping each one alone."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

MAX_PROBES = 12
"""Each is a whole call. The errors of the steps between them are interpolated."""
MAX_STEPS = 50
"""A longer call is planned as one of this length, and its schedule carries over."""
_LEAST_ERROR = 1e-7


def options_for(gaps: Sequence[int]) -> dict[str, Any]:
    """Of `cache_steps`. A line needs two computed steps, and the schedule decides the rest."""
    return {"schedule": list(gaps), "first_steps": 2, "last_steps": 0}


def step_errors(steps: int, error_of: Callable[[dict[str, Any]], float]) -> list[float]:
    """For each step, if any can be skipped. `error_of` makes a call with these options."""
    if steps < 3:
        return []
    # Errors change fastest at both ends, so the probes are closest there.
    spread = (1 - np.cos(np.linspace(0, np.pi, MAX_PROBES))) / 2
    probes = sorted({round(2 + (steps - 3) * share) for share in spread})
    alone = ([1] * (step - 1) + [2] + [1] * (steps - step - 1) for step in probes)
    errors = np.nan_to_num([error_of(options_for(gaps)) for gaps in alone], nan=1)
    return np.exp(np.interp(range(steps), probes, np.log(errors.clip(_LEAST_ERROR, 1)))).tolist()


def best_gaps(errors: Sequence[float], share: float) -> list[int]:
    """The schedule that computes this share of the steps, at the least predicted error.

    A line through steps a and b misses step k by (k - a)(k - b) / 2 times as much as in a probe.
    That factor is squared, since the correction that follows mends short gaps best. A probe's
    error counts by its root, since on a few images it may be small by luck.
    """
    steps = min(len(errors), MAX_STEPS)
    weights = [errors[round(k * (len(errors) - 1) / (steps - 1))] ** 0.5 for k in range(steps)]

    @cache
    def missed(a: int, b: int, end: int) -> float:
        return sum(weights[k] * ((k - a) * (k - b) / 2) ** 2 for k in range(b + 1, end))

    @cache
    def best(a: int, b: int, more: int) -> tuple[float, tuple[int, ...]]:
        if not more:
            return missed(a, b, steps), ()
        rests = ((k, best(b, k, more - 1)) for k in range(b + 1, steps - more + 1))
        return min((missed(a, b, k) + error, (k, *rest)) for k, (error, rest) in rests)

    count = min(max(math.floor(share * steps + 1e-9), 2), steps)
    return [b - a for a, b in pairwise((0, 1, *best(0, 1, count - 2)[1], steps))]
