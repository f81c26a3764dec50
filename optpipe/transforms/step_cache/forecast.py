"""A skipped step's output, and the correction for it at the next computed step.

With y(a) and y(b) the last two computed outputs, and k the next computed step:

    forecast(j) = y(b) + (j - b) · (y(b) - y(a)) / (b - a)              for b < j < k
    returned(k) = y(k) + gain · (k - b - 1) / 2 · (y(k) - forecast(k))

Once y(k) is known, the line from y(b) to y(k) is a better guess at the skipped outputs. The second
term is the sum of what the forecasts missed of that line. A sampler adds outputs up, so the error
leaves the latents again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from optpipe.runtime.compat import pytree
from optpipe.transforms.parallel import collectives
from optpipe.transforms.step_cache.schedule import Schedule

_FADING_GAPS = 1.5
"""The gain falls to 0 at this many gaps from the end: the last steps weigh differently."""


class Pass:
    """A pass that has begun. Under a threshold, it may yet end after its first block."""

    def __init__(self, threshold: float | None, earlier: Tensor | None, is_split: bool) -> None:
        self.reads_first_block = threshold is not None
        self.first_residual: Tensor | None = None
        self.is_skipped = False
        """If so, whatever it returns is dropped."""
        self._threshold, self._earlier, self._is_split = threshold, earlier, is_split

    def ends_after(self, before: Tensor, after: Tensor) -> bool:
        """Given the tokens on both sides of the first block. The batch's worst row decides."""
        self.first_residual = after - before
        if self._earlier is not None:
            sizes = torch.stack([_size(self.first_residual - self._earlier), _size(self._earlier)])
            change, size = collectives.summed(sizes) if self._is_split else sizes
            self.is_skipped = bool((change / size).max() < self._threshold)
        return self.is_skipped


current_pass: ContextVar[Pass | None] = ContextVar("cached_pass", default=None)


def deciding_pass() -> Pass | None:
    """The running pass, if its first block may end it. The user's torch.compile sees none."""
    this = None if torch.compiler.is_dynamo_compiling() else current_pass.get()
    return this if this and this.reads_first_block else None


class Forecast:
    """Of one guidance branch of one call."""

    def __init__(self, schedule: Schedule, scheduler: Any, is_split: bool = False) -> None:
        """`is_split`: whether ranks share out the tokens, and so must skip the same steps."""
        self._schedule, self._is_split = schedule, is_split
        self._gain = _gain_for(scheduler)
        self._known: list[tuple[int, list[Any]]] = []
        self._structure: Any = None
        self._first_residual: Tensor | None = None
        self._skipped = 0

    def may_skip(self, step: int, steps: int) -> bool:
        return len(self._known) >= min(self._schedule.first_steps, 2) and (
            self._schedule.may_skip(step, self._known[-1][0], steps)
        )

    def step(
        self, step: int, steps: int, compute: Callable[[], Any], skip: bool | None = None
    ) -> tuple[Any, bool]:
        """The denoiser's result, and whether it is a forecast. Other branches may decide `skip`."""
        threshold = self._schedule.threshold
        may_skip = skip is not False and self.may_skip(step, steps)
        if not may_skip or (threshold is not None and not skip):
            this = Pass(threshold, self._first_residual if may_skip else None, self._is_split)
            token = current_pass.set(this)
            try:
                result = compute()
            finally:
                current_pass.reset(token)
            if not this.is_skipped:
                self._first_residual = this.first_residual
                return self._learn(step, steps, result), False
        self._skipped += 1
        return pytree.tree_unflatten(self._at(step), self._structure), True

    def _at(self, step: int) -> list[Any]:
        (earlier, olds), (later, news) = self._known[0], self._known[-1]
        return _lerp(olds, news, (step - earlier) / (later - earlier) if earlier < later else 1)

    def _learn(self, step: int, steps: int, result: Any) -> Any:
        outputs, structure = pytree.tree_flatten(result)
        if not all(output is None or _is_real(output) for output in outputs):
            self._known = []
            return result
        if self._known and formats_of(outputs) != formats_of(self._known[-1][1]):
            self._known = []
        gain = self._gain * (1 - _FADING_GAPS * (self._skipped + 1) / (steps - step))
        if self._known and self._skipped and gain > 0:
            returned = _lerp(self._at(step), outputs, 1 + gain * self._skipped / 2)
            result = pytree.tree_unflatten(returned, structure)
        # Copies, since a pipeline may write to its result, and a graph does at its next replay.
        copies = [None if output is None else output.clone() for output in outputs]
        self._known = [*self._known[-1:], (step, copies)]
        self._structure, self._skipped = structure, 0
        return result


def _gain_for(scheduler: Any) -> float:
    """A multistep solver takes differences of predicted noise, which can magnify a correction."""
    config = getattr(scheduler, "config", {})
    magnifies = config.get("prediction_type") == "epsilon" and config.get("solver_order", 1) > 1
    return 0.5 if magnifies else 1


def formats_of(values: list[Any]) -> list[Any]:
    return [(v.shape, v.dtype, v.device) if isinstance(v, Tensor) else type(v) for v in values]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _lerp(starts: list[Any], ends: list[Any], share: float) -> list[Any]:
    pairs = zip(starts, ends, strict=True)
    return [None if end is None else start.lerp(end, share) for start, end in pairs]


def _size(tokens: Tensor) -> Tensor:
    return tokens.abs().flatten(1).mean(1, dtype=torch.float32)
