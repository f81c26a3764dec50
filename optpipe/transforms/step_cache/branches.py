"""The passes of a step, such as those of CFG, which are skipped together or not at all.

Guidance multiplies their difference. Two forecasts err alike, so little of their error is in it,
but a forecast beside a computed output would have all of its error multiplied.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from optpipe.transforms.step_cache.clock import Clock
from optpipe.transforms.step_cache.forecast import Forecast, formats_of

_PLAIN = Tensor | int | float | str | torch.dtype | torch.device | None


class Branch:
    """The passes of one guidance branch, from step to step."""

    def __init__(self, forecast: Forecast, version: Hashable, inputs: list[Any]) -> None:
        self.forecast = forecast
        self.version = version
        """It changes with the model, and when a callback edits a tensor."""
        odd = (type(leaf).__name__ for leaf in inputs if not isinstance(leaf, _PLAIN))
        self.refusal = next((f"is given a {kind}, which it may write to" for kind in odd), None)
        self._inputs = inputs
        self._constant: list[int] | None = None

    def goes_on_with(self, inputs: list[Any]) -> bool:
        """What the first two steps shared, such as the prompt, must stay."""
        if formats_of(inputs) != formats_of(self._inputs):
            return False
        places = range(len(inputs)) if self._constant is None else self._constant
        kept = [n for n in places if _equal(inputs[n], self._inputs[n])]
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


def _equal(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return first is second or (isinstance(first, int | float | str) and first == second)
    return first.equal(second)
