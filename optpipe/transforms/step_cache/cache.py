"""Step caching: run only the first block on some steps, and extrapolate the others' residual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[..., Any]
"""Calls its first argument with the others, perhaps through a graph."""
NOISY_STEPS = (
    "latest call: nothing skipped, as its scheduler adds noise that cannot be extrapolated"
)


class Schedule(NamedTuple):
    interval: int | None
    threshold: float | None
    first_steps: int
    last_steps: int

    def may_skip(self, step: int, latest_computed: int, steps: int) -> bool:
        is_due = self.interval is not None and step - latest_computed >= self.interval
        return self.first_steps <= step < steps - self.last_steps and not is_due

    def count_skips(self, steps: int) -> int:
        """For a schedule without a threshold."""
        computed = [0]
        for step in range(1, steps):
            if not self.may_skip(step, computed[-1], steps):
                computed.append(step)
        return steps - len(computed)


def note_skips(monitor: Any, skipped: int, steps: int, *remarks: str) -> None:
    counts = f"latest call: skipped {skipped} of {steps} steps"
    monitor.notes["cache_steps"] = "; ".join([counts, *remarks])


class Forecast:
    """What the skipped blocks added at the last two steps that ran them, in one guidance branch."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._known: list[tuple[int, list[Tensor]]] = []
        self._first_residual: Tensor | None = None

    def should_skip(self, step: int, steps: int, first_residual: Tensor | None) -> bool:
        if self._known and step <= self._known[-1][0]:  # The schedule has begun again.
            self._known = []
        return (
            len(self._known) >= min(self.schedule.first_steps, 2)
            and self.schedule.may_skip(step, self._known[-1][0], steps)
            and self._changed_little(first_residual)
        )

    def add(self, step: int, residuals: list[Tensor], first_residual: Tensor | None) -> None:
        self._known = [*self._known[-1:], (step, residuals)]
        self._first_residual = first_residual

    def at(self, step: int) -> list[Tensor]:
        """On the line through the last two: far nearer than the last one alone."""
        if len(self._known) == 1:
            return self._known[-1][1]
        (earlier, olds), (later, news) = self._known
        share = (later - step) / (later - earlier)
        return [new.lerp(old, share) for old, new in zip(olds, news, strict=True)]

    def _changed_little(self, now: Tensor | None) -> bool:
        before, threshold = self._first_residual, self.schedule.threshold
        if threshold is None or now is None or before is None:
            return threshold is None
        change, size = self._over_all_tokens(torch.stack([_size(now - before), _size(before)]))
        return bool((change / size).max() < threshold)  # The worst row decides.

    def _over_all_tokens(self, sizes: Tensor) -> Tensor:
        return sizes


class StepCache(Forecast):
    """For a fused forward, whose first block, other blocks and head are three methods."""

    def __init__(self, model: Any, tally: list[bool] | None) -> None:
        super().__init__(model.schedule)
        self.model = model
        self._tally = tally
        """Which steps of the call were skipped, if this guidance branch counts them."""

    def denoise(self, step: int, steps: int, run: Run, latents: Tensor, conditions: Any) -> Tensor:
        embedded, state = run(self.model.first_block, latents, conditions)
        first_residual = None if self.schedule.threshold is None else state[0] - embedded
        if skips := self.should_skip(step, steps, first_residual):
            h = add_residual(state[0], *self.at(step))
        else:
            h = run(self.model.other_blocks, state, conditions)
            self.add(step, [h - state[0]], first_residual)
        if self._tally is not None:
            self._tally.append(skips)
            note_skips(self.model.monitor, sum(self._tally), len(self._tally))
        return run(self.model.head, h, conditions, tuple(latents.shape[2:]))


def add_residual(h: Tensor, residual: Tensor) -> Tensor:
    """Trained models' values reach the end of float16's range."""
    h = h + residual
    return h.nan_to_num(nan=torch.nan) if h.dtype == torch.float16 else h


def _size(tokens: Tensor) -> Tensor:
    return tokens.abs().flatten(1).mean(1, dtype=torch.float32)
