"""One pass through a denoiser's blocks, which either records what they add or stands in for them.

Nothing is known of a block beforehand. Its residual streams are the results that have the shape of
an argument, and a skipped block returns those arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optpipe.runtime.compat import pytree, tree_leaves
from optpipe.transforms.step_cache.cache import Forecast, Schedule, add_residual


class OtherBlocks(Exception):
    """This pass calls other blocks than the recorded one did."""


class _Block(NamedTuple):
    module: nn.Module
    sources: list[int | None] | None
    """For each part of its result, the argument that it continues. None if the block must run."""
    structure: Any


class Branch:
    """The passes of one guidance branch, from step to step."""

    def __init__(self, schedule: Schedule, version: int, inputs: list[Any]) -> None:
        self.version = version
        """Of the model's `Watch`."""
        self.forecast = Forecast(schedule)
        self.blocks: list[_Block] = []
        self.places: list[int] = []
        """For each residual, the block after which it is added."""
        self.sums_residuals = True
        """Right if the model only adds to the streams between blocks, as ControlNet does."""
        self.is_proven = False
        self.refusal: str | None = None
        self._inputs = inputs
        self._constant: list[int] | None = None

    def goes_on_with(self, inputs: list[Any]) -> bool:
        """What the first two steps shared, such as the prompt, must stay."""
        if list(map(_format, inputs)) != list(map(_format, self._inputs)):
            return False
        places = range(len(inputs)) if self._constant is None else self._constant
        kept = [n for n in places if _equal(inputs[n], self._inputs[n])]
        if self._constant is None:
            self._constant = kept
        return kept == self._constant

    def judge(self, agrees: bool) -> None:
        self.is_proven = agrees
        if not agrees:
            self.forecast = Forecast(self.forecast.schedule)
            if not self.sums_residuals:
                self.refusal = "reads more of its blocks than the last one's result"
            self.sums_residuals = False


class BlockPass:
    def __init__(self, branch: Branch, step: int, steps: int | None) -> None:
        """Without `steps`, it skips whatever the schedule says."""
        self.skips = False
        self._branch, self._step, self._steps = branch, step, steps
        self._count = 0
        self._first_residual: Tensor | None = None
        self._residuals: dict[int, list[Tensor]] = {}
        self._run: tuple[int, list[Tensor], list[Tensor]] | None = None
        """Of blocks that feed one another: the last one's number, and the streams at both ends."""

    def call(self, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        number, known = self._count, self._branch.blocks
        self._count += 1
        block = known[number] if number < len(known) else None
        if block.module is not module if block else self._branch.is_proven:
            raise OtherBlocks
        inputs = tree_leaves((args, kwargs))
        if self.skips and block and block.sources:
            return self._stand_in(number, block, inputs)

        result = forward(*args, **kwargs)
        outputs, structure = pytree.tree_flatten(result)
        if block is None:
            known.append(block := _Block(module, _sources(outputs, inputs), structure))
        before = [inputs[n] for n in block.sources or () if n is not None]
        after = [output for output in outputs if output is not None]
        if number == 0:
            self._decide(before, after)
        elif block.sources:
            self._record(number, before, after)
        return result

    def require_all_blocks(self) -> None:
        """The last one adds the estimate, so a pass that stops before it would have none."""
        if self._count < len(self._branch.blocks):
            raise OtherBlocks

    def keep(self) -> None:
        """After a pass that skipped nothing."""
        self._end_run()
        self._branch.places = [n for n, residuals in self._residuals.items() for _ in residuals]
        residuals = [residual for some in self._residuals.values() for residual in some]
        self._branch.forecast.add(self._step, residuals, self._first_residual)

    def _decide(self, before: list[Tensor], after: list[Tensor]) -> None:
        branch = self._branch
        if branch.forecast.schedule.threshold is not None and before:
            start, end = max(zip(before, after, strict=True), key=lambda pair: pair[0].numel())
            self._first_residual = end - start
        self.skips = bool(branch.places) and (
            self._steps is None
            or branch.forecast.should_skip(self._step, self._steps, self._first_residual)
        )
        if self.skips:
            for place, residual in zip(branch.places, branch.forecast.at(self._step), strict=True):
                self._residuals.setdefault(place, []).append(residual)

    def _stand_in(self, number: int, block: _Block, inputs: list[Any]) -> Any:
        parts = [None if n is None else inputs[n] for n in block.sources or ()]
        if residuals := self._residuals.pop(number, None):
            parts = [h if h is None else add_residual(h, residuals.pop(0)) for h in parts]
        return pytree.tree_unflatten(parts, block.structure)

    def _record(self, number: int, before: list[Tensor], after: list[Tensor]) -> None:
        if self._run and list(map(id, before)) == list(map(id, self._run[2])):
            before = self._run[1]
        else:
            self._end_run()
        self._run = number, before, after

    def _end_run(self) -> None:
        if self._run is None:
            return
        (number, before, after), self._run = self._run, None
        residuals = list(map(torch.sub, after, before))
        if self._branch.sums_residuals and self._residuals:
            last, earlier = next(reversed(self._residuals.items()))
            if list(map(_format, earlier)) == list(map(_format, residuals)):
                residuals = list(map(torch.add, residuals, self._residuals.pop(last)))
        self._residuals[number] = residuals


def _sources(outputs: list[Any], inputs: list[Any]) -> list[int | None] | None:
    sources: list[int | None] = []
    for output in outputs:
        alike = [n for n, given in enumerate(inputs) if _format(given) == _format(output)]
        if output is None:
            sources.append(None)
        elif not (alike and isinstance(output, Tensor) and output.is_floating_point()):
            return None
        else:
            if len(alike) > 1:
                alike.sort(key=lambda n: float((output - inputs[n]).float().norm()))
            sources.append(alike[0])
    return sources


def _format(value: Any) -> Any:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else type(value)


def _equal(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return first is second or (isinstance(first, int | float | str) and first == second)
    return first.equal(second)
