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


def note_skips(monitor: Any, skipped: int, steps: int) -> None:
    monitor.notes["cache_steps"] = f"latest call: skipped {skipped} of {steps} steps"


class StepCache:
    """Serves one guidance branch of one call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.schedule: Schedule = model.schedule
        self.skipped = False
        """Whether the latest step was."""
        self._residuals: list[tuple[int, Tensor]] = []
        """What the later blocks added, at the last two steps that computed it."""
        self._first_residual: Tensor | None = None

    def denoise(self, step: int, steps: int, run: Run, latents: Tensor, conditions: Any) -> Tensor:
        embedded, state = run(self.model.first_block, latents, conditions)
        first_residual = None if self.schedule.threshold is None else state[0] - embedded
        if self._residuals and step <= self._residuals[-1][0]:  # The schedule has begun again.
            self._residuals = []
        self.skipped = (
            len(self._residuals) >= min(self.schedule.first_steps, 2)
            and self.schedule.may_skip(step, self._residuals[-1][0], steps)
            and self._changed_little(first_residual)
        )
        if self.skipped:
            h = state[0] + self._extrapolate(step)
            if h.dtype == torch.float16:  # FLUX's values reach the end of its range.
                h = h.nan_to_num(nan=torch.nan)
        else:
            h = run(self.model.other_blocks, state, conditions)
            self._residuals = [*self._residuals[-1:], (step, h - state[0])]
            self._first_residual = first_residual
        return run(self.model.head, h, conditions, tuple(latents.shape[2:]))

    def _changed_little(self, now: Tensor | None) -> bool:
        before, threshold = self._first_residual, self.schedule.threshold
        if threshold is None or now is None or before is None:
            return True
        change, size = self._over_all_tokens(torch.stack([_size(now - before), _size(before)]))
        return bool((change / size).max() < threshold)  # The worst row decides.

    def _over_all_tokens(self, sizes: Tensor) -> Tensor:
        return sizes

    def _extrapolate(self, step: int) -> Tensor:
        """On the line through the last two residuals: far nearer than the last one alone."""
        if len(self._residuals) == 1:
            return self._residuals[-1][1]
        (earlier, old), (later, new) = self._residuals
        return new.lerp(old, (later - step) / (later - earlier))


def _size(tokens: Tensor) -> Tensor:
    return tokens.abs().mean((1, 2), dtype=torch.float32)
