"""Skipping all blocks but the first, on steps where what they add can be foretold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Run = Callable[..., Any]
"""Calls its first argument with the others, perhaps through a graph."""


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


def note_skips(monitor: Any, skipped: int, steps: int) -> None:
    monitor.notes["cache_steps"] = f"latest call: skipped {skipped} of {steps} steps"


class StepCache:
    """Serves one guidance branch of one call."""

    def __init__(self, model: Any, steps: int) -> None:
        self.model = model
        self.schedule: Schedule = model.schedule
        self.steps = steps
        self._step = self._skipped = 0
        self._residuals: list[tuple[int, Tensor]] = []
        """What the later blocks added, at the last two steps that computed it."""
        self._first_residual: Tensor | None = None

    def denoise(self, run: Run, latents: Tensor, conditions: Any) -> Tensor:
        embedded, state = run(self.model.enter, latents, conditions)
        first_residual = None if self.schedule.threshold is None else state[0] - embedded
        if self._can_skip(first_residual):
            h = state[0] + self._foretell()
            if h.dtype == torch.float16:  # FLUX's values reach the end of its range.
                h = h.nan_to_num(nan=torch.nan)
            self._skipped += 1
        else:
            h = run(self.model.deepen, state, conditions)
            self._residuals = [*self._residuals[-1:], (self._step, h - state[0])]
            self._first_residual = first_residual
        self._step += 1
        note_skips(self.model.monitor, self._skipped, self._step)
        return run(self.model.leave, h, conditions, tuple(latents.shape[2:]))

    def _can_skip(self, first_residual: Tensor | None) -> bool:
        if not self._residuals:
            return False
        if not self.schedule.may_skip(self._step, self._residuals[-1][0], self.steps):
            return False
        threshold = self.schedule.threshold
        if threshold is None or first_residual is None or self._first_residual is None:
            return True
        change = _size(first_residual - self._first_residual) / _size(self._first_residual)
        return bool(change.max() < threshold)  # The worst row decides.

    def _foretell(self) -> Tensor:
        """On the line through the last two residuals: far nearer than the last one alone."""
        if len(self._residuals) == 1:
            return self._residuals[-1][1]
        (earlier, old), (later, new) = self._residuals
        return new.lerp(old, (later - self._step) / (later - earlier))


def _size(tokens: Tensor) -> Tensor:
    return tokens.abs().mean((1, 2), dtype=torch.float32)
