"""Which steps may be skipped."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np


class Schedule(NamedTuple):
    interval: int | None
    threshold: float | None
    first_steps: int
    last_steps: int
    gaps: tuple[int, ...] = ()
    """From each computed step to the next, or to the end."""
    protected: tuple[float, float] | None = None
    """A stretch of the call that is never skipped, from one share of its steps to another."""

    def may_skip(self, step: int, latest_computed: int, steps: int) -> bool:
        is_due = self.interval is not None and step - latest_computed >= self.interval
        is_listed = bool(self.gaps) and step in computed_steps(self.gaps, steps)
        is_protected = self.protected and self.protected[0] <= step / steps <= self.protected[1]
        is_between_ends = self.first_steps <= step < steps - self.last_steps
        return is_between_ends and not (is_due or is_listed or is_protected)

    def computed(self, steps: int) -> list[int]:
        """For a schedule without a threshold."""
        computed = [0]
        for step in range(1, steps):
            if not self.may_skip(step, computed[-1], steps):
                computed.append(step)
        return computed


@lru_cache(64)
def computed_steps(gaps: tuple[int, ...], steps: int) -> frozenset[int]:
    """In a call of any length: the same share of its steps, spread in the same way."""
    edges = np.array([0, *accumulate(gaps)]) * steps / sum(gaps)
    count = max(round(len(gaps) * steps / sum(gaps)), 1)
    places = np.interp(np.arange(count) * len(gaps) / count, np.arange(len(edges)), edges)
    chosen = [0]
    for number, place in enumerate(places[1:], 1):
        chosen.append(min(max(round(place), chosen[-1] + 1), steps - count + number))
    return frozenset(chosen)
