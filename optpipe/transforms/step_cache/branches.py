"""The passes of a step, such as those of CFG, which are skipped together or not at all.

Guidance multiplies their difference. Two forecasts err alike, so little of their error is in it,
but a forecast beside a computed output would have all of its error multiplied.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.call import current_call
from optpipe.runtime.compat import version_of
from optpipe.transforms.step_cache.clock import Clock
from optpipe.transforms.step_cache.forecast import Forecast, formats_of

_PLAIN = Tensor | int | float | str | torch.dtype | torch.device | None


class _Input:
    """An argument as it was, though the user's code may write to it between steps."""

    def __init__(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_inference():  # Its writes are not counted.
            call = current_call.get()
            value = value if call and call.is_undisturbed else value.clone()
        self._value = value
        self._version = version_of(value) if isinstance(value, Tensor) else 0

    def equals(self, other: Any) -> bool:
        value = self._value
        if isinstance(value, Tensor):
            return version_of(value) == self._version and (other is value or other.equal(value))
        return other is value or (isinstance(other, int | float | str) and other == value)


class Branch:
    """The passes of one guidance branch, from step to step."""

    def __init__(self, forecast: Forecast, version: Hashable, inputs: list[Any]) -> None:
        self.forecast = forecast
        self.version = version
        """It changes with the model, and when a callback edits a tensor."""
        odd = (type(leaf).__name__ for leaf in inputs if not isinstance(leaf, _PLAIN))
        self.refusal = next((f"is given a {kind}, which it may write to" for kind in odd), None)
        self._inputs = list(map(_Input, inputs))
        self._formats = formats_of(inputs)
        self._constant: list[int] | None = None

    def goes_on_with(self, inputs: list[Any]) -> bool:
        """What the first two steps shared, such as the prompt, must stay."""
        if formats_of(inputs) != self._formats:
            return False
        places = range(len(inputs)) if self._constant is None else self._constant
        kept = [n for n in places if self._inputs[n].equals(inputs[n])]
        if self._constant is None:
            self._constant = kept
        return kept == self._constant

    def may_skip(self, clock: Clock) -> bool:
        return not self.refusal and self.forecast.may_skip(clock.step, clock.steps)


class Branches:
    def __init__(self) -> None:
        self._before: dict[Hashable, Branch] = {}
        """Those of the previous step. One that misses a step begins again."""
        self._now: dict[Hashable, Branch] = {}
        self._place: tuple[Clock, int] | None = None
        self._is_skipped: bool | None = None
        """Whether this step's passes were, so far."""

    def of(
        self,
        key: Hashable,
        clock: Clock,
        version: Hashable,
        inputs: list[Any],
        new_forecast: Callable[[], Forecast],
    ) -> Branch:
        if self._place != (clock, clock.step):
            self._before = self._now if self._place == (clock, clock.step - 1) else {}
            self._now, self._place, self._is_skipped = {}, (clock, clock.step), None
        branch = self._before.get(key)
        if branch is None or branch.version != version or not branch.goes_on_with(inputs):
            branch = Branch(new_forecast(), version, inputs)
        self._now[key] = branch
        return branch

    def run(self, branch: Branch, clock: Clock, compute: Callable[[], Any]) -> tuple[Any, bool]:
        """The result, and whether it is a forecast. A step's first pass decides for the rest."""
        skip = self._is_skipped
        if skip is None and not all(other.may_skip(clock) for other in self._before.values()):
            skip = False
        if branch.refusal:
            result, self._is_skipped = compute(), False
        else:
            result, self._is_skipped = branch.forecast.step(clock.step, clock.steps, compute, skip)
        return result, self._is_skipped
